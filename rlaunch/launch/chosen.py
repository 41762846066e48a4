"""An agent and its settings, chosen from a task's spaces and the budget.

They serve `rlaunch train` and are the defaults of profiles. They lie under all that the user gives, and the run stores
the result, so a later release may choose otherwise. A file that has an agent and a `version` asks for fixed defaults.
"""

import functools
import json
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
from yaml import Node

from rlaunch.common.errors import UserError
from rlaunch.config import document, load
from rlaunch.config.agent_keys import keys_in
from rlaunch.config.load import Override
from rlaunch.config.schema import Profile
from rlaunch.launch import plan
from rlaunch.launch.agent_class import IMPORT_SECONDS, where_it_trains
from rlaunch.machine.python import NoAnswerError, ask

Settings = dict[str, Any]

SLOW_STEP_SECONDS = 0.005  # from here on, replaying a step costs less than playing another
BATCH = 16
MAX_PRICES = 3
BODY_JOINTS = 3  # so many continuous actions have to be coordinated
STEPS, STEPS_TO_THRESHOLD, STEPS_WITH_REPLAY = 1_000_000, 5_000_000, 300_000
REPLAY_BYTES, REPLAY_STEPS = 2**30, 500_000
_ONLY_ACTIONS = {"sac": "box", "dqn": "discrete", "r2d2": "discrete"}
_SOAP = {"name": "soap", "beta2": 0.99, "epsilon": 1e-8}


class Task(NamedTuple):
    """What `environments.describe` found."""

    env: Settings  # the keys that keep a picture's states apart
    picture: tuple[int, int] | None
    has_grid: bool
    frame_bytes: int
    action_kind: str
    actions: int
    summary: str
    reward_threshold: float | None
    episode_steps: int | None
    batch_multiple: int
    step_seconds: float
    costs: list[float]


def agent_for(task: Task) -> str:
    """PPO needs the least CPU time, unless the environment takes most of it."""
    off_policy = {"box": "sac", "discrete": "dqn"}.get(task.action_kind)
    return off_policy if off_policy and task.step_seconds >= SLOW_STEP_SECONDS and not task.picture else "ppo"


def _convolutions(side: int) -> list[Settings]:
    """They shrink the longer side to at most 6."""
    stride = 4 if side >= 56 else 2 if side >= 24 else 1
    layers = [{"channels": 16, "kernel": max(stride, 3), "stride": stride, "padding": int(stride < 4)}]
    side = -(-side // stride)
    while side > 6:
        layers.append({"channels": 32, "kernel": 3, "stride": 2, "padding": 1})
        side = -(-side // 2)
    return layers


def _encoder(task: Task) -> Settings:
    if task.picture:
        return {"convolutions": _convolutions(max(task.picture)), "dense": [256], "layer_norm": True}
    if task.has_grid:
        return {"grid_convolutions": [{"channels": 16, "kernel": 2, "padding": 0}] * 2, "dense": [64]}
    return {"dense": [64, 64], "activation": "tanh", "normalise": "running"}


def _ppo(task: Task, steps: int | None) -> Settings:
    # A short budget gets short rollouts, so that it still has some sixty of them.
    is_body = task.action_kind == "box" and task.actions >= BODY_JOINTS and not task.picture
    lengths = (128, 64, 32, 16) if is_body else (64, 32, 16)
    rollout = next((length for length in lengths if steps is None or steps >= 60 * BATCH * length), 8)
    agent = {"rollout": rollout, "gae_lambda": 0.9, "value_weight": 0.5, "normalise_advantages": True}
    ppo: Settings = {"epochs": 4, "minibatches": 4, "value_clip": None}
    optimizer = {"learning_rate": 3e-3, "half_rate_step": 500_000, "max_gradient_norm": 1}
    if task.picture:  # the critic teaches the shared layers to see
        agent |= {"gae_lambda": 0.8, "value_weight": 2, "scaled_reward_limit": 10}
        ppo |= {"epochs": 2, "critic_lambda": 0.93, "random_preferences": 3 * (task.action_kind == "discrete")}
        optimizer = {"learning_rate": 2e-3, "epsilon": 1e-7, "max_gradient_norm": 5}
    elif task.has_grid:  # rewards are rare there, and standardising would magnify the critic's noise until one comes
        agent["normalise_advantages"] = False
    elif is_body:  # a gait takes long to pay, and bold updates settle for standing still before one is found
        agent |= {"gae_lambda": 0.95, "entropy_weight": 0.005}
        ppo["separate_critic"], optimizer = True, {"learning_rate": 1e-3, "max_gradient_norm": 1}
        if steps is None or steps > STEPS:  # once a gait is found, the bonus would widen the noise without end
            agent["entropy_weight"], optimizer["half_rate_step"] = 0.001, STEPS
    else:
        agent |= {"gamma": 0.985, "entropy_weight": 0 if task.action_kind == "box" else 0.003}
        ppo |= {"epochs": 5, "critic_lambda": 0.95, "separate_critic": True}
    optimizer["anneal"] = steps is not None
    return {"agent": agent | {"ppo": ppo}, "optimizer": optimizer, "learner": {"precision": "float32"}}


def _actor_critic(task: Task, steps: int | None) -> Settings:
    agent = {"rollout": 16, "memory": 128 if task.picture else 32, "gae_lambda": 0.9, "value_weight": 1}
    agent |= {"entropy_weight": 0.005, "normalise_advantages": not task.has_grid, "normalise_rewards": True}
    feudal = {"goal_size": 16, "embedding": 8, "manager_weight": 0.3, "intrinsic_gamma": 0.9}
    optimizer = {"learning_rate": 2e-3, "half_rate_step": 300_000, "max_gradient_norm": 2}
    return {"agent": agent | {"feudal": feudal}, "optimizer": optimizer}


def _count_weight(task: Task) -> float:
    """A bonus for exploring, in the task's own units, where its rewards will not lead the agent to the goal."""
    if min(task.costs) >= 0 and (task.reward_threshold or 0) > 0:  # there is a reward that random play did not find
        return (task.reward_threshold or 0) / 100
    # Steps have a fixed price. A larger bonus would pay the agent for not arriving.
    return max(min(task.costs), 0) if len(task.costs) <= MAX_PRICES else 0


def _replay(task: Task, steps: int | None, ratio: float, **more: float) -> Settings:
    capacity = min(REPLAY_BYTES // (task.frame_bytes + 200), REPLAY_STEPS, steps or REPLAY_STEPS)
    return {"capacity": max(capacity, 20_000), "warm_up": 2000, "ratio": ratio, **more}


def _sac(task: Task, steps: int | None) -> Settings:
    ratio = 16 if task.picture else 192 if task.step_seconds >= SLOW_STEP_SECONDS else 60
    return {
        "agent": {"rollout": 3, "dense": [128, 128], "activation": "relu", "layer_norm": True},
        "learner": {"batch": 80},
        "replay": _replay(task, steps, ratio, priority_exponent=0),
        "optimizer": {"learning_rate": 2e-3, "anneal": steps is not None, "max_gradient_norm": 10},
    }


def _dqn(task: Task, steps: int | None) -> Settings:
    if task.picture:
        return _dqn_on_pictures(task, steps)
    exploration = {"epsilon_spread": 4, "evaluation_envs": 4}
    return {
        "agent": {"rollout": 4, "dqn": exploration, "dense": [128, 128], "activation": "relu", "layer_norm": True},
        "learner": {"batch": 64},
        "replay": _replay(task, steps, 16, priority_exponent=0),
        "optimizer": {"learning_rate": 1e-3, "half_rate_step": 200_000, "max_gradient_norm": 10},
    }


def _dqn_on_pictures(task: Task, steps: int | None) -> Settings:
    """Pictures are costly, so exploration fades and every environment is both learned from and scored."""
    exploration = {"epsilon": 0.8, "epsilon_spread": 4, "half_epsilon_step": 10_000, "evaluation_envs": 0}
    dqn = exploration | {"bins": 51, "trace_lambda": 0.8, "gap_weight": 0.5, "target_rate": 0.04}
    # Returns of several steps are those of the policy that played, so the buffer holds only recent ones.
    replay = _replay(task, min(steps or STEPS, 120_000), 4, warm_up=4000)
    optimizer: Settings = {"learning_rate": 2.5e-3, "anneal": steps is not None, "max_gradient_norm": 10}
    if steps is None or steps > STEPS:  # the rate that learns fastest is too noisy to keep for long
        optimizer["half_rate_step"] = STEPS
    return {
        "agent": {"rollout": 8, "dense": [256, 256], "scaled_reward_limit": 10, "dqn": dqn},
        "learner": {"batch": 32},
        "replay": replay | {"priority_exponent": 0.7, "importance_exponent": 0.4},
        "optimizer": optimizer,
    }


def _r2d2(task: Task, steps: int | None) -> Settings:
    r2d2 = {"burn_in": 4, "head": 64, "target_every": 20, "epsilon_spread": 4, "evaluation_envs": 2}
    return {
        "agent": {"rollout": 8, "memory": 128 if task.picture else 32, "normalise_rewards": True, "r2d2": r2d2},
        "learner": {"batch": 32},
        "replay": _replay(task, steps, 2 if task.picture else 4),
        "optimizer": {"learning_rate": 2e-3, "half_rate_step": 200_000},
    }


_BY_AGENT = {"ppo": _ppo, "sac": _sac, "dqn": _dqn, "r2d2": _r2d2}


def settings_for(task: Task, agent: str, steps: int | None, workers: int = 1) -> list[Settings]:
    """Layers of a profile, the weakest first."""
    batch = max(BATCH // workers, 4) if agent == "ppo" else BATCH  # its workers share one batch
    # Enough episodes for a steady mean, yet few enough to follow the policy as it changes.
    window = min(max(20_000 // (task.episode_steps or 1000), 20), 100)
    shared: Settings = {
        "workers": 1,
        "return_window": window,
        "env": task.env | {"batch": -(-batch // task.batch_multiple) * task.batch_multiple},
        "agent": {"name": agent, "trace": True, **_encoder(task)},
        "optimizer": _SOAP,
    }
    if weight := _count_weight(task):
        shared["agent"]["curiosity"] = {"count_weight": weight}
    return [shared, _BY_AGENT.get(agent, _actor_critic)(task, steps)]


@functools.cache
def _described(env: bytes, python: str, folder: str, environ: tuple[tuple[str, str], ...]) -> Task:
    settings = json.loads(env)
    try:
        function = "rlaunch.train.environments:describe"
        return Task(**ask(python, function, settings, environ=dict(environ), cwd=folder, timeout=IMPORT_SECONDS))
    except NoAnswerError as error:
        lines = [f"{settings['id']} failed in {python}, which tried it in order to choose an agent:", *error.lines]
        way_out = "If it only works where the run trains, give the profile `version: 2` and an `agent` section."
        raise UserError("\n".join([*lines, way_out])) from None


def with_choices(
    nodes: list[Node], changes: Sequence[Override], tell: Callable[[str], object], ends: bool = False
) -> list[Node]:
    """A profile's `nodes` on top of the chosen settings. With `ends`, a goal is chosen too."""
    if not load.awaits_choice(nodes):
        return nodes
    given = {key for node in (*nodes, *load.as_layers(changes)) for key, _ in keys_in(node)}
    asked = load.bind_unchecked(nodes, changes)
    if asked.env is None or not asked.built_in or not asked.agent.is_built_in:
        return nodes
    task = _described(msgspec.json.encode(asked.env), *where_it_trains(asked, plan.caller_environ(), os.getcwd()))
    agent = asked.agent.name if "agent.name" in given else agent_for(task)
    if _ONLY_ACTIONS.get(agent, task.action_kind) != task.action_kind:
        kind = _ONLY_ACTIONS[agent].title()
        raise UserError(f"{agent} needs {kind} actions, and {asked.env.id} has {task.summary}. Choose ppo.")
    steps, target = asked.steps, asked.target_return if "target_return" in given else task.reward_threshold
    if ends and "steps" not in given:
        steps = STEPS_WITH_REPLAY if agent in ("sac", "dqn") and not task.picture else STEPS
        steps = STEPS_TO_THRESHOLD if target is not None else steps
    layers = settings_for(task, agent, steps, asked.workers or 1)
    layers += [{"steps": steps, "target_return": target}] * ends
    chosen = [document.from_value(layer, "--agent") for layer in layers]
    for line in _summary(load.bind_profile([*chosen, *nodes], changes), task, ends):
        tell(line)
    return [*chosen, *nodes]


def _summary(profile: Profile, task: Task, ends: bool) -> list[str]:
    agent, env = profile.agent, profile.training_env
    layers = f"layers of {', '.join(map(str, agent.dense)) or 'none'}"
    layers = f"convolutions and {layers}" if task.picture or task.has_grid else layers
    lines = [f"Chose {agent.name} with {layers}, on {env.batch} copies of {env.id} ({task.summary})."]
    target, window = profile.target_return, profile.return_window
    goals = [] if target is None else [f"at a mean return of {target:g} over {window} episodes"]
    goals += [f"after {profile.steps:,} steps"] if profile.steps else []
    return [*lines, f"It ends {', or '.join(goals) or 'when you stop it'}."] if ends else lines
