"""An experiment of AIcrowd's Procgen starter kit, an RLlib configuration, as a profile."""

import math
from collections.abc import Callable
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta
from yaml import MappingNode, Node, ScalarNode

from rlaunch.common.errors import UserError, suggest
from rlaunch.common.fields import Fraction, Positive, Section, Size, Weight
from rlaunch.config import document
from rlaunch.config.binding import Binder, fold
from rlaunch.config.schema import Count, Profile
from rlaunch.envs.families import PROCGEN_SCORES
from rlaunch.envs.settings import ProcgenSettings

_AGENTS = {"ppo": "ppo", "randompolicy": "random", "custom/customrandomagent": "random"}
_FRAMES = {"procgen_env_wrapper": 1, "stacked_procgen_env": 4}
_IMPALA = {"convolutions": [], "impala": [16, 32, 32], "dense": [256]}
MAX_BATCH_PER_WORKER = 4096


# The keys that carry over, with the defaults of RLlib 0.8's PPO.
class _Game(ProcgenSettings, frozen=True):
    env_name: str = "coinrun"


class _Model(Section, frozen=True):
    custom_model: str | None = None
    conv_filters: tuple[tuple[Size, tuple[Size, Size], Size], ...] | None = None
    fcnet_hiddens: tuple[Size, ...] = (256, 256)


class _Config(Section, frozen=True):
    env_config: _Game = _Game()
    model: _Model = _Model()
    gamma: Fraction = 0.99
    lambda_: Fraction = 1.0
    lr: Weight = 5e-5
    num_sgd_iter: Size = 30
    sgd_minibatch_size: Size = 128
    train_batch_size: Size = 4000
    vf_loss_coeff: Weight = 1.0
    entropy_coeff: Weight = 0.0
    clip_param: Positive = 0.3
    vf_clip_param: Positive = 10.0
    grad_clip: Positive = 1e12
    clip_rewards: bool = False
    horizon: Size | None = None
    num_workers: Count = 2
    num_envs_per_worker: Size = 1
    num_gpus: Weight = 0
    seed: Annotated[int, Meta(ge=0, lt=2**32)] | None = None


class _Stop(Section, frozen=True):
    timesteps_total: Annotated[int, Meta(ge=1, le=10**15)] | None = None
    episode_reward_mean: Annotated[float, Meta(ge=-1e12, le=1e12)] | None = None


class _Experiment(Section, frozen=True):
    run: str
    env: str = "procgen_env_wrapper"
    stop: _Stop = _Stop()
    keep_checkpoints_num: Size = 3
    config: _Config = _Config()


def _keys(node: Node) -> set[str]:
    pairs = node.value if isinstance(node, MappingNode) else []
    return {fold(key.value) for key, _ in pairs if isinstance(key, ScalarNode)}


def is_experiment(node: MappingNode) -> bool:
    return _keys(node).isdisjoint(Profile.__struct_fields__) and any("run" in _keys(v) for _, v in node.value)


def _known_part(node: Node, kind: Any, ignored: list[str], prefix: str = "") -> Node:
    """`node` without the keys that `kind` lacks, whose names go to `ignored`."""
    if not isinstance(node, MappingNode) or get_args(kind) or not issubclass(kind, Section):
        return node
    fields, kept = {field.name.rstrip("_"): field for field in msgspec.structs.fields(kind)}, []
    for key, value in (pair for layer in document.layers(node) for pair in layer):
        if (field := fields.get(fold(str(key.value)))) is None:
            ignored.append(f"{prefix}{key.value}")
        elif value.value != "":
            inner = _known_part(value, field.type, ignored, "" if field.name == "config" else f"{field.name}.")
            kept.append((ScalarNode(key.tag, field.name, key.start_mark, key.end_mark), inner))
    return MappingNode(node.tag, kept, node.start_mark, node.end_mark)


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def fit_batch(config: _Config, workers: int) -> tuple[int, int, int]:
    """Environments for each worker, the rollout and the minibatches, with as near the same batch as can be."""
    share = max(round(config.train_batch_size / workers), 1)
    minibatches = min(max(round(config.train_batch_size / config.sgd_minibatch_size), 1), share)
    wanted = max(config.num_workers, 1) * config.num_envs_per_worker / workers
    possible = (d for d in _divisors(share) if share // d >= minibatches and d <= MAX_BATCH_PER_WORKER)
    envs = min(possible, key=lambda d: abs(math.log(d / wanted)))
    return envs, share // envs, minibatches


def _network(model: _Model, tell: Callable[[str], object]) -> dict[str, Any]:
    if (model.custom_model or "").startswith("impala_cnn"):
        return _IMPALA
    source = "conv_filters and fcnet_hiddens" if model.conv_filters else "the IMPALA network"
    if model.custom_model:
        tell(f"The code of the model '{model.custom_model}' is not loaded: rlaunch uses {source}, with ReLU.")
    if not model.conv_filters:
        return _IMPALA
    layers = [{"channels": c, "kernel": k, "stride": s, "padding": k // 2} for c, (k, _), s in model.conv_filters]
    return {"convolutions": layers, "dense": model.fcnet_hiddens}


def _read(root: MappingNode, tell: Callable[[str], object]) -> _Experiment:
    if len(root.value) > 1:
        raise UserError(f"{document.where(root.value[1][0])}: a second experiment begins. Keep one in each file.")
    binder, ignored = Binder(), list[str]()
    experiment: _Experiment = binder.bind(_Experiment, [_known_part(root.value[0][1], _Experiment, ignored)])
    game = experiment.config.env_config.env_name
    if experiment.run.casefold() not in _AGENTS:
        binder.refuse(("run",), f"rlaunch has no '{experiment.run}'. Choose PPO or RandomPolicy.")
    if experiment.env.casefold() not in _FRAMES:
        binder.refuse(("env",), f"rlaunch cannot load '{experiment.env}'. {suggest(experiment.env, _FRAMES)}")
    if game.casefold() not in PROCGEN_SCORES:
        binder.refuse(
            ("config", "env_config", "env_name"), f"Procgen has no such game. {suggest(game, PROCGEN_SCORES)}"
        )
    if ignored:
        tell(f"This is a starter-kit experiment. rlaunch ignores: {', '.join(dict.fromkeys(ignored))}.")
    return experiment


def translate(
    root: MappingNode, workers: int | None, cores: int, gpus: int, tell: Callable[[str], object]
) -> dict[str, Any]:
    """`workers` is the number that the command line insists on."""
    experiment = _read(root, tell)
    config, agent = experiment.config, _AGENTS[experiment.run.casefold()]
    asked, used_gpus = max(config.num_workers, 1), min(math.ceil(config.num_gpus), gpus)
    workers = workers or max(d for d in _divisors(config.train_batch_size) if d <= min(asked, cores))
    envs, rollout, minibatches = fit_batch(config, workers)
    batch = workers * envs * rollout
    kept = "kept" if batch == config.train_batch_size else f"near {config.train_batch_size:,}"
    tell(
        f"It asks for {asked} worker(s) and {config.num_gpus:g} GPU(s). Here it gets {workers} and {used_gpus}: "
        f"{envs} environment(s) each, for {rollout} steps, so the batch is {batch:,} ({kept})."
    )
    options = msgspec.structs.asdict(config.env_config)
    ppo = {"epochs": config.num_sgd_iter, "minibatches": minibatches, "scale_rewards": False}
    return {
        "description": f"The starter-kit experiment {root.value[0][0].value}",
        "workers": workers,
        "steps": experiment.stop.timesteps_total,
        "target_return": experiment.stop.episode_reward_mean,
        "return_window": 100,
        "seed": config.seed,
        "gpus": ",".join(map(str, range(used_gpus))) or None,
        "checkpoints": {"keep": experiment.keep_checkpoints_num},
        "env": {
            "id": options.pop("env_name"),
            "batch": envs,
            "frames": _FRAMES[experiment.env.casefold()],
            "max_steps": config.horizon,
            "procgen": options,
        },
        "agent": {
            "name": agent,
            **_network(config.model, tell),
            "rollout": rollout if agent == "ppo" else min(rollout, 64),
            "gamma": config.gamma,
            "gae_lambda": config.lambda_,
            "value_weight": config.vf_loss_coeff,
            "entropy_weight": config.entropy_coeff,
            "clip_rewards": config.clip_rewards,
            "normalise_advantages": True,
            "ppo": ppo | {"clip": config.clip_param, "value_clip": config.vf_clip_param},
        },
        "optimizer": {"learning_rate": config.lr, "max_gradient_norm": config.grad_clip, "epsilon": 1e-8},
    }
