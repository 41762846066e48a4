"""`agent.replays`: A3C and FeUdal also learn from earlier rollouts, with V-trace's correction."""

import pytest
import torch
from harness import LEAN
from in_process import profile_with
from torch.testing import assert_close

from rlaunch.algos.make import make_agent
from rlaunch.algos.rollout import Rollout
from rlaunch.algos.settings import AgentSettings, FeudalSettings
from rlaunch.envs.base import Spaces
from rlaunch.launch import memory
from rlaunch.train import checkpoint

AGENTS = ["a3c", "feudal"]
LENGTH, WIDTH = 12, 30


def agent_of(name, replays=1, **settings):
    torch.manual_seed(0)
    own = {"feudal": FeudalSettings(goal_size=4, horizon=3)}
    settings = AgentSettings(name, rollout=LENGTH, replays=replays, normalise_advantages=True, **own | settings)
    return make_agent(Spaces((4,), 3), settings)


@torch.no_grad()
def played_by(agent):
    torch.manual_seed(1)
    seen, starts = torch.randn(LENGTH + 1, WIDTH, 4), torch.rand(LENGTH + 1, WIDTH) < 0.1
    actions, rewards = torch.randint(3, (LENGTH, WIDTH)), 1 + torch.rand(LENGTH, WIDTH)
    state, outputs = agent.initial_state(WIDTH), []
    for t in range(LENGTH):
        output, state = agent.act(seen[t], starts[t], state)
        state = agent.remember(state, actions[t].numpy(), rewards[t].numpy())
        outputs.append(output)
    never = torch.zeros_like(starts[1:])
    return Rollout(seen, starts, actions, rewards, never, agent.initial_state(WIDTH), torch.stack(outputs))


@pytest.mark.parametrize(
    ("name", "changes"), [("a3c", {}), ("feudal", {}), ("feudal", {"feudal": FeudalSettings(last_action=True)})]
)
def test_a_rollout_of_the_present_policy_gives_the_loss_that_it_would_without_replays(name, changes):
    plain, replaying = agent_of(name, replays=0, **changes), agent_of(name, **changes)
    assert_close(replaying.loss(played_by(plain)), plain.loss(played_by(plain)))


@pytest.mark.parametrize("name", AGENTS)
def test_an_action_that_the_policy_has_given_up_is_pushed_no_further(name):
    """Standardising the advantages after weighting them would give it the negative of their mean."""
    agent, logits = agent_of(name), []
    rollout = played_by(agent)

    def without_the_first_action(module, inputs, output):
        if (output := output - torch.tensor([30.0, 0, 0])).requires_grad:
            logits.append(output)
        return output

    agent.action_noise.register_forward_hook(without_the_first_action)
    [gradient] = torch.autograd.grad(agent.loss(rollout)[1]["policy_loss"], logits)
    assert gradient[..., 0].abs().max() < 1e-9 and gradient[..., 1].abs().max() > 1e-4


def test_a_subclass_gets_replays_only_if_it_says_that_it_corrects_for_them():
    parent = type(agent_of("a3c"))
    assert parent.replayable and not type("Own", (parent,), {}).replayable
    assert type("Own", (parent,), {"replayable": True}).replayable


def test_the_kept_rollouts_count_towards_a_runs_memory():
    assert 1 < memory.replay_bytes_per_step(profile_with("pong-feudal")) / (42 * 40 * 2) < 1.3
    assert memory.replay_bytes_per_step(profile_with("pong-feudal", "agent.replays=0")) == 0


def test_replays_multiply_the_updates_and_not_the_steps(cli):
    settings = ["agent.replays=2", "agent.rollout=8", "env.batch=4", "replay.capacity=2000", "target_return=null"]
    changes = [f"--set={setting}" for setting in [*settings, "server.gradients_per_update=1"]]
    cli.run("up", "cartpole-a3c", "-w", 2, "--steps", 6400, "--seed", 0, *changes, *LEAN, "--mode=child", "--name=run")
    tally = checkpoint.load_latest(cli.dir(), print).tally
    assert tally.updates == pytest.approx(3 * tally.step / 32, rel=0.05)
    assert max(tally.recent_returns) > 100  # random play lasts about 20 steps
