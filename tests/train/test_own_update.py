"""What the standalone loop keeps for an agent, and what every loop refuses to lose."""

import io

import pytest
import torch
from in_process import new_run, profile_with
from torch import nn

from rlaunch.algos.make import check_trainable
from rlaunch.api import Agent, AgentSettings, ReplayBuffer, Rollout, Spaces, StandaloneAgent
from rlaunch.common.errors import RunError, UserError
from rlaunch.train.checkpoint import portable
from rlaunch.train.standalone import StandaloneWorker, TrainingState
from rlaunch.train.weights import FlatWeights, WeightCopy

SPACES = Spaces((4,), 2)


def test_replay_keeps_the_latest_steps_and_tells_a_time_limit_from_an_end():
    observations = torch.arange(5.0).view(5, 1, 1)
    starts, truncated = torch.tensor([[1, 0, 1, 1, 0]]).T.bool(), torch.tensor([[0, 1, 0, 0]]).T.bool()
    steps = torch.arange(4)[:, None]
    rollout = Rollout(
        observations, starts, steps, 10.0 * steps, truncated, (), final_observations=torch.tensor([[9.0]])
    )
    torch.manual_seed(0)
    for capacity in (2, 3, 5):
        replay = ReplayBuffer(capacity)
        replay.add(rollout)
        replay.add(rollout)
        sampled = set(zip(*(column.flatten().tolist() for column in replay.sample(200)), strict=True))
        played = [(0, 0, 0, 1, False), (1, 1, 10, 9, False), (2, 2, 20, 3, True), (3, 3, 30, 4, False)]
        assert len(replay) == capacity and sampled == set(played[-capacity:])


class Scheduled(nn.Module):
    def __init__(self, setting):
        super().__init__()
        self.weight, self.temperature = nn.Parameter(torch.ones(2)), torch.ones((), requires_grad=True)
        self.optimizers = {
            "weight": torch.optim.Adam([self.weight], 0.1),
            "loose": torch.optim.Adam([self.temperature]),
        }
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizers["weight"], [1, 4])
        self.calls, self.setting = 0, setting

    def learn(self):
        for _ in range(3):
            self.calls += 1
            (self.weight.square().sum() * self.temperature).backward()
            for optimizer in self.optimizers.values():
                optimizer.step()
                optimizer.zero_grad()
            self.schedule.step()


def test_optimizers_schedules_and_loose_tensors_go_on_as_if_never_stopped():
    agent, resumed, file = Scheduled(1), Scheduled(2), io.BytesIO()
    state = TrainingState(agent)
    agent.learn()
    torch.save(portable(state.state_dict()), file)
    resumed.load_state_dict(agent.state_dict())
    TrainingState(resumed).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    agent.learn()
    resumed.learn()
    assert torch.equal(agent.weight, resumed.weight) and agent.temperature == resumed.temperature != 1
    assert (resumed.calls, resumed.setting) == (6, 2), "a number that training changed goes on, and no other"


class Plain(StandaloneAgent):
    def __init__(self, spaces, settings):
        super().__init__(spaces, settings)
        self.online = nn.Linear(4, 2)


class LateTarget(Plain):
    def update(self, rollout, step):
        return {}

    def begin_training(self, optimizer):
        self.target = nn.Linear(4, 2)


class OnlyLoss(Plain):
    def loss(self, rollout):
        return self.online.bias.sum(), {}


def test_a_module_that_a_checkpoint_could_not_be_loaded_into_is_refused(tmp_path):
    profile = profile_with("cartpole-ppo", f"agent.name={__name__}:LateTarget", "agent.trains_as=standalone")
    with pytest.raises(UserError, match=r"'target\.bias'.*`__init__`"):
        StandaloneWorker(new_run(tmp_path), profile)


@pytest.mark.parametrize(("kind", "message"), [(OnlyLoss, "never calls. Define `update`"), (Plain, "has no `update`")])
def test_an_agent_without_an_update_is_refused(kind, message):
    with pytest.raises(UserError, match=message):
        check_trainable(kind(SPACES, AgentSettings(name="mine:Mine", trains_as="standalone")))


def test_a_weight_that_the_loop_would_overwrite_fails_the_run_and_names_the_hook(tmp_path):
    agent, run = Agent(SPACES, AgentSettings(name="mine:Mine")), new_run(tmp_path)
    agent.online, agent.target, agent.norm = nn.Linear(4, 2), nn.Linear(4, 2).requires_grad_(False), nn.BatchNorm1d(4)
    values = FlatWeights(agent).values
    copy, newest = WeightCopy(run, agent, values), values.clone()
    copy.overwrite(newest)
    copy.overwrite(newest + 1)
    agent.norm(torch.ones(3, 4))
    copy.overwrite(newest)
    assert run.outcome.read() is None
    agent.target.load_state_dict(agent.online.state_dict())
    with pytest.raises(RunError, match=r"'target\.weight' and 1 more.*after_update.*StandaloneAgent"):
        copy.overwrite(newest)
    assert run.outcome.read().state == "failed"
