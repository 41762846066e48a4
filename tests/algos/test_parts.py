"""The encoder of observations that have parts: pictures, grids of symbols or planes, and vectors."""

import pytest
import torch
from torch.testing import assert_close

from rlaunch.algos.curiosity import whole_loss
from rlaunch.algos.make import make_agent
from rlaunch.algos.networks import Encoder
from rlaunch.algos.normalisation import Normaliser, moments
from rlaunch.algos.rollout import Rollout
from rlaunch.algos.settings import AgentSettings, Convolution, CuriositySettings
from rlaunch.envs.base import Part, Spaces
from rlaunch.train.player import Policy

PARTS = (
    Part("speed", "vector", (2,)),
    Part("camera", "image", (5, 5, 3)),
    Part("map", "grid", (2, 3, 2), symbols=30),
    Part("heat", "grid", (2, 2, 1)),
)
PACKED, LONE_GRID = Spaces((2 * 93,), 3, parts=PARTS), Spaces((2, 3, 4), 3, parts=PARTS[2:3])
SMALL = {"convolutions": (Convolution(4, 3, 2),), "dense": (8,), "memory": 6, "activation": "elu"}


def observations(spaces, *batch):
    if spaces.is_image:
        return torch.randint(30, (*batch, *spaces.shape)).byte()
    frames = (*batch, 2)
    speed, heat = 100 + 5 * torch.randn(*frames, 2), 50 * torch.randn(*frames, 4)
    return torch.cat([speed, torch.randint(256, (*frames, 75)), torch.randint(30, (*frames, 12)), heat], -1).flatten(-2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("spaces", [PACKED, LONE_GRID])
def test_every_number_of_every_frame_reaches_the_features(spaces):
    encoder, one = Encoder(spaces, AgentSettings(**SMALL)), observations(spaces, 1).flatten(1).clamp(max=28)
    changed = (one + torch.eye(one.shape[1], dtype=one.dtype)).view(1, -1, *spaces.shape)
    assert ((encoder(changed) - encoder(one.view(1, 1, *spaces.shape))).abs().amax(-1) > 1e-5).all()


def test_a_part_has_its_frames_as_channels_whether_it_is_packed_or_alone():
    frames, settings = torch.randint(30, (1, 1, 2, 2, 3, 2)), AgentSettings(**SMALL)
    packed, alone = Encoder(Spaces((24,), 3, parts=PARTS[2:3]), settings), Encoder(LONE_GRID, settings)
    alone.convolutions, alone.dense = packed.convolutions, packed.dense
    as_packed = packed(frames.flatten(2).float())
    alone.convolutions._spaces = LONE_GRID
    assert_close(alone(torch.cat(frames.unbind(2), -1).byte()), as_packed)


@pytest.mark.parametrize("running", [False, True])
def test_each_part_is_normalised_as_its_kind_is(running):
    normaliser, samples = Normaliser(PACKED, running), observations(PACKED, 2000)
    normaliser.calibrate(samples)
    speed, camera, symbols, heat = normaliser(samples).view(-1, 93).split([2, 75, 12, 4], -1)
    assert torch.equal(symbols, samples.view(-1, 93)[:, 77:89])
    for part in (speed, camera, heat):
        assert abs(part.mean()) < 0.01 and abs(part.std() - 1) < 0.01
    if running:
        before = normaliser.shift.clone()
        normaliser.add(moments(samples + 1))
        assert (normaliser.shift != before).nonzero().flatten().tolist() == [0, 1, 93, 94]


def test_a_large_grid_makes_no_huge_layer():
    spaces = Spaces((100, 100, 1), 3, parts=(Part("", "grid", (100, 100, 1), 2),))
    assert Encoder(spaces, AgentSettings(dense=())).size == 13 * 13 * 16


@pytest.mark.parametrize("spaces", [PACKED, LONE_GRID])
@pytest.mark.parametrize(("name", "variant"), [("a3c", "action"), ("feudal", "stateAenc")])
def test_agents_and_curiosity_learn_through_every_part_and_a_trace_acts_alike(spaces, name, variant):
    agent = make_agent(
        spaces, AgentSettings(name, **SMALL, trace=True, curiosity=CuriositySettings(variant, hidden=32))
    )
    seen, never, state = observations(spaces, 4, 2), torch.zeros(4, 2).bool(), agent.initial_state(2)
    whole_loss(agent, Rollout(seen, never, torch.ones(3, 2).long(), torch.randn(3, 2), never[1:], state))[0].backward()
    assert all(p.grad.any() for encoder in (agent.encoder, agent.curiosity.encoder) for p in encoder.parameters())
    policy = Policy(agent, seed=0)
    with torch.no_grad():
        for step in seen:
            outputs = policy.choose(step.numpy(), never[0].numpy(), state).outputs
            assert_close(torch.from_numpy(outputs), agent.act(step, never[0], state)[0])
