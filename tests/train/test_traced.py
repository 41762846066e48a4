"""`agent.trace` gives exactly what the agent's own `act` gives."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from in_process import profile_with
from torch import nn
from torch.nn import functional

from rlaunch.algos.make import make_agent
from rlaunch.api import A3C, AgentSettings
from rlaunch.envs.base import Spaces
from rlaunch.train.player import Policy
from rlaunch.train.traced import MAX_RECORDINGS, TracedStep
from rlaunch.train.weights import FlatWeights


def same(left, right):
    return all(torch.equal(*pair) for pair in zip(left, right, strict=True))


@pytest.mark.parametrize("name", ["pong-a3c", "pong-feudal", "pong-r2d2", "procgen-ppo", "cartpole-r2d2"])
def test_a_shipped_agent_acts_the_same_while_its_weights_change_and_move(name):
    torch.manual_seed(0)
    is_image, calls = not name.startswith("cartpole"), []
    agent = make_agent(Spaces((40, 40, 3) if is_image else (4,), 6), profile_with(name).agent)

    def act(observations, starts, *state):
        outputs, after = agent.act(observations, starts, state)
        return outputs, *after

    replayed = TracedStep(lambda *inputs: calls.append(1) or act(*inputs), agent)
    state, history = agent.initial_state(3), []
    for step in range(12):
        if step == 4:
            FlatWeights(agent)
        with torch.inference_mode():
            for parameter in agent.parameters():
                parameter.add_(0.01 * torch.randn_like(parameter))
            observations = torch.randint(256, (3, *agent.spaces.shape)).to(torch.uint8 if is_image else torch.float32)
            inputs = (observations, torch.rand(3) < 0.3, *state)
            history.append((replayed(*inputs), act(*inputs)))
        state = history[-1][0][1:]
    assert all(same(*pair) for pair in history), "and no later step wrote over an earlier one's outputs"
    assert len(calls) == 2


class Scheduled(A3C):
    """Its logits follow a Python number, which changes outside `act`."""

    boost = 0

    def forward(self, *inputs):
        logits, *rest = super().forward(*inputs)
        return logits + self.boost, *rest


class Vouched(Scheduled):
    traceable = True


@pytest.mark.parametrize(
    ("kind", "is_traced"), [(Scheduled, False), (Vouched, True), (type("Heir", (Vouched,), {}), False)]
)
@torch.no_grad()
def test_a_users_class_is_traced_only_if_it_says_so_itself(kind, is_traced):
    agent = kind(Spaces((4,), 2), AgentSettings("mine:Mine", trace=True))
    policy, inputs = Policy(agent, seed=0), (np.zeros((1, 4), np.float32), np.ones(1, bool), agent.initial_state(1))
    first = policy.choose(*inputs).outputs
    agent.boost = 5
    assert policy.choose(*inputs).outputs == pytest.approx(first + 5 * (not is_traced))


STEPS = {
    "a constant that is changed in place": lambda x: torch.tensor([1.0, 2, 3]).add_(x[0]),
    "a view that is changed in place": lambda x: (y := x + 1, y[:, 1:].mul_(2))[0],
    "a change of shape in place": lambda x: (x * 2).unsqueeze_(0).transpose_(1, 2).exp(),
    "several results": lambda x: functional.layer_norm(x, (3,)) + x.max(1).indices[:, None],
    "padding that is then changed": lambda x: functional.pad(x, (1, 2, 0, 1), value=3.0).mul_(2),
    "indexing": lambda x: x[torch.arange(len(x)), x.argmax(1)],
    "assignment": lambda x: torch.zeros(len(x), 3).scatter_add_(1, x.argsort(1), x),
    "copies": lambda x: x.expand(2, -1, -1).contiguous().transpose(0, 2).contiguous().double(),
    "its input": lambda x: x,
    "noise": lambda x: functional.dropout(x, 0.5) + torch.randn_like(x),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@torch.no_grad()
def test_a_users_operations_are_replayed(step, capsys):
    replayed = TracedStep(lambda x: [step(x)], nn.Identity())
    for seed, batch in enumerate([2, 2, 5, 2, 5]):
        x = torch.randn(batch, 3, generator=torch.Generator().manual_seed(seed))
        results = [(torch.manual_seed(seed), way(x))[1] for way in (replayed, lambda x: [step(x)])]
        assert same(*results)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x + 1 if x.sum() > 0 else x,
        lambda x: x * x.tolist()[0],
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: x[x > 0],
    ],
)
@torch.no_grad()
def test_a_step_that_depends_on_values_is_run_as_it_is_written(step, capsys):
    replayed = TracedStep(lambda x: [step(x)], nn.Identity())
    for x in torch.tensor([[1.0, 2], [-3, 1], [-1, -1]]):
        assert same(replayed(x), [step(x)])
    assert capsys.readouterr().out.count("agent.trace is ignored") == 1


@torch.no_grad()
def test_only_so_many_sizes_of_batch_are_kept():
    recorded = []
    replayed = TracedStep(lambda x: recorded.append(len(x)) or [x + 1], nn.Identity())
    for batch in 2 * [*range(1, MAX_RECORDINGS + 2)]:
        assert replayed(torch.zeros(batch))[0].sum() == batch
    assert recorded[MAX_RECORDINGS:] == 2 * [MAX_RECORDINGS + 1]


RECORD_ONE_STEP = """
import sys, torch
from rlaunch.train.traced import TracedStep
layer = torch.nn.Linear(2, 2)
with torch.no_grad():
    TracedStep(lambda inputs: [layer(inputs).relu()], layer)(torch.zeros(1, 2))
print("torch._dynamo" in sys.modules)
"""


def test_recording_does_not_import_torchs_compiler():
    assert subprocess.check_output([sys.executable, "-c", RECORD_ONE_STEP], text=True) == "False\n"
