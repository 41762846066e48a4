"""Properties of A3C and FeUdal whose loss lets an agent run for hours and learn nothing."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from torch.testing import assert_close

from rlaunch.algos.feudal import FeudalState
from rlaunch.algos.make import make_agent
from rlaunch.algos.networks import Encoder, Keypoints
from rlaunch.algos.rollout import Rollout
from rlaunch.algos.settings import AgentSettings, Convolution, FeudalSettings
from rlaunch.config import load
from rlaunch.envs.base import Spaces
from rlaunch.envs.make import make_env
from rlaunch.train.player import Player
from rlaunch.train.weights import FlatWeights

HORIZON, LENGTH, BATCH = 4, 13, 3
VECTORS, IMAGES = Spaces((5,), 3), Spaces((9, 9, 2), 3)
both_agents = pytest.mark.parametrize("name", ["a3c", "feudal"])
every_variant = pytest.mark.parametrize("name", ["a3c", "feudal", "feudal with random goals"])
ADDITIONS = {"manager_memory": 5, "distance_weight": 0.1, "random_goals": 0.5, "random_goal_steps": 3}


def build(name, spaces=VECTORS, seed=0, start_rate=0.1, **changes):
    torch.manual_seed(seed)
    name, _, variant = name.partition(" ")
    feudal = FeudalSettings(goal_size=6, horizon=HORIZON, embedding=2, **ADDITIONS if variant else changes)
    settings = AgentSettings(name, (Convolution(4, 3, 2), Convolution(3, 3, 1, 1)), (8,), "elu", 7, feudal=feudal)
    agent = make_agent(spaces, settings)
    for parameter in agent.parameters():
        torch.nn.init.normal_(parameter, std=0.4)  # large enough for a fault to show
    shape = (LENGTH + 1, BATCH, *spaces.shape)
    rollout = Rollout(
        observations=torch.randint(256, shape).byte() if spaces.is_image else torch.randn(shape),
        starts=torch.rand(LENGTH + 1, BATCH) < start_rate,
        actions=torch.randint(3, (LENGTH, BATCH)),
        rewards=torch.randn(LENGTH, BATCH),
        truncated=torch.zeros(LENGTH, BATCH).bool(),
        state=agent.initial_state(BATCH),
    )
    return agent, rollout


def layers_with_gradient(agent):
    return {name.partition(".")[0] for name, p in agent.named_parameters() if p.grad is not None and p.grad.any()}


def unroll(agent, rollout, steps=slice(None), state=None):
    logits, *_, state = agent(rollout.observations[steps], rollout.starts[steps], state or rollout.state)
    return logits, state


@every_variant
@given(seed=st.integers(0, 10_000), spaces=st.sampled_from([VECTORS, IMAGES]))
def test_logits_when_acting_equal_logits_when_training(name, seed, spaces):
    agent, rollout = build(name, spaces, seed)
    state, acted = rollout.state, []
    for observations, starts in zip(rollout.observations, rollout.starts, strict=True):
        with torch.no_grad():
            logits, state = agent.act(observations, starts, state)
        acted.append(logits)
    assert_close(torch.stack(acted), unroll(agent, rollout)[0], atol=1e-4, rtol=1e-4)


@every_variant
@given(seed=st.integers(0, 10_000), cut=st.integers(1, LENGTH))
def test_a_rollout_split_anywhere_gives_the_same_outputs(name, seed, cut):
    agent, rollout = build(name, seed=seed)
    first, between = unroll(agent, rollout, slice(cut))
    second, last = unroll(agent, rollout, slice(cut, None), between)
    assert_close((torch.cat([first, second]), last), unroll(agent, rollout), atol=1e-4, rtol=1e-4)


@both_agents
@given(seed=st.integers(0, 10_000), cut=st.integers(1, LENGTH))
def test_nothing_crosses_an_episode_boundary(name, seed, cut):
    agent, rollout = build(name, seed=seed)
    rollout.starts[cut] = True
    assert_close(unroll(agent, rollout)[0][cut:], unroll(agent, rollout, slice(cut, None))[0], atol=1e-4, rtol=1e-4)


@both_agents
def test_every_loss_is_a_scalar_and_the_mean_of_each_environments_own(name):
    """A [T, B] tensor broadcast against a [T, B, 1] one would mix environments."""
    agent, rollout = build(name)
    _, together = agent.loss(rollout)
    alone = [
        agent.loss(Rollout(*(part[:, [slot]] for part in rollout[:5]), agent.initial_state(1)))[1]
        for slot in range(BATCH)
    ]
    for term in together.keys() - {"goal_spread"}:
        assert together[term].shape == ()
        assert_close(together[term], torch.stack([terms[term] for terms in alone]).mean(), atol=1e-4, rtol=1e-4)


def test_one_slot_of_the_dilated_lstm_changes_a_step():
    agent, rollout = build("feudal", start_rate=0)
    _, before = unroll(agent, rollout, slice(6))
    outputs = agent(rollout.observations[6:7], rollout.starts[6:7], before)
    before, after = FeudalState(*before), outputs.state
    assert torch.equal(after.slot_hidden[:-1], before.slot_hidden[1:])
    expected, _ = agent.manager(after.latents[-1], (before.slot_hidden[0], before.slot_cell[0]))
    assert_close(after.slot_hidden[-1], expected)
    pooled = after.slot_hidden.sum(0)
    assert_close(after.goals[-1], pooled / pooled.norm(dim=-1, keepdim=True))


def test_the_worker_sums_the_last_horizon_of_goals():
    agent, rollout = build("feudal", start_rate=0)
    outputs = agent(rollout.observations, rollout.starts, rollout.state)
    direction = agent.goal_projection(outputs.goals[-HORIZON:].sum(0) * 2 / HORIZON)
    embeddings = agent.action_embeddings(outputs.worker_features[-1]).view(BATCH, 3, 2)
    assert_close(outputs.logits[-1], torch.einsum("bak,bk->ba", embeddings, direction))


@pytest.mark.parametrize(
    ("term", "reached"),
    [
        ("policy_loss", {"encoder", "worker", "action_embeddings", "goal_projection"}),
        ("value_loss", {"encoder", "worker", "worker_critics"}),
        ("intrinsic_value_loss", {"encoder", "worker", "worker_critics"}),
        ("manager_loss", {"encoder", "latent", "manager"}),
        ("manager_value_loss", {"encoder", "latent", "manager", "manager_critic"}),
    ],
)
def test_which_loss_reaches_which_parameter(term, reached):
    agent, rollout = build("feudal")
    agent.loss_terms(rollout)[term].backward()
    assert layers_with_gradient(agent) == reached


@pytest.mark.parametrize(
    ("term", "reached"),
    [
        ("policy_loss", {"encoder", "worker", "action_embeddings", "goal_projection"}),
        ("manager_loss", {"encoder", "manager", "goal_head"}),
        ("manager_value_loss", {"encoder", "manager", "manager_critic"}),
        ("distance_loss", {"encoder", "latent"}),
    ],
)
def test_with_a_memory_of_its_own_the_manager_leaves_the_latent_space_to_the_distance_loss(term, reached):
    agent, rollout = build("feudal with random goals")
    agent.loss_terms(rollout)[term].backward()
    assert layers_with_gradient(agent) == reached


def test_random_goals_are_held_and_annealed_and_never_played_in_evaluation():
    torch.manual_seed(0)
    feudal = FeudalSettings(goal_size=4, horizon=2, random_goals=0.8, random_goal_steps=5, random_goal_half_life=10)
    agent = make_agent(VECTORS, AgentSettings("feudal", dense=(), memory=2, feudal=feudal))
    observations, starts = torch.randn(40, 200, 5), torch.zeros(40, 200).bool()

    def goals():
        return agent(observations, starts, agent.initial_state(200)).goals[2:].unflatten(0, (8, 5))

    agent.eval()
    own = goals()
    assert (own.diff(dim=1) != 0).any(-1).all()
    agent.train()
    for updates, share in {0: 0.8, 20: 0.2}.items():
        agent.after_update(updates)
        given = goals()
        is_random = (given != own).any(-1).any(1)
        assert is_random.float().mean().item() == pytest.approx(share, abs=0.04)
        held = given.transpose(1, 2)[is_random]
        assert (held == held[:, :1]).all() and held[:, 0].mean(0).norm() < 0.15
        assert_close(held.norm(dim=-1), torch.ones(held.shape[:2]), atol=2e-3, rtol=0)


def test_a_keypoint_is_the_centre_and_the_amount_of_a_channels_activity():
    images = torch.zeros(1, 3, 5, 2)
    images[0, 0, 4, 0], images[0, 2, 4, 0] = 1, 2
    # The masses 1 and 4 are in the rows -1 and 1 of the column 1, and a mass of 1 at the centre is added.
    assert_close(Keypoints(3, 5)(images)[0], torch.tensor([[3 / 6, 0], [5 / 6, 0], [5 / 6, 0]]))


@pytest.mark.parametrize("shape", [(9, 9, 2), (12, 20, 2)])
def test_global_pooling_gives_the_same_features_wherever_a_sprite_is(shape):
    torch.manual_seed(0)
    settings = AgentSettings(convolutions=(Convolution(5, 3),), dense=(), global_pool=True)
    encoder, pictures = Encoder(Spaces(shape, 3), settings), torch.zeros(1, 3, *shape)
    pictures[0, 0, 2, 3] = pictures[0, 1, 6, 5] = 255
    here, there, nowhere = encoder(pictures)[0]
    assert_close(here, there)
    assert encoder.size == len(here) == 5 and (here > nowhere).any()


def test_the_manager_sees_only_the_games_reward():
    (agent, rollout), (louder, _) = build("feudal"), build("feudal", intrinsic_weight=5)
    before = agent.loss_terms(rollout)
    changed = {term for term, value in louder.loss_terms(rollout).items() if value != before[term]}
    assert changed == {"policy_loss", "intrinsic_value_loss"}


@both_agents
def test_the_flat_vector_is_the_agents_weights_and_gradient(name):
    (agent, rollout), (other, _) = build(name, IMAGES), build(name, IMAGES, seed=1)
    agent.encoder.normaliser.calibrate(rollout.observations[:, 0])
    agent.loss(rollout)[0].backward()
    expected = [parameter.grad.clone() for parameter in agent.parameters()]
    source, target = FlatWeights(agent), FlatWeights(other)
    target.values.copy_(source.values)
    other.loss(rollout)[0].backward()
    assert_close([parameter.grad for parameter in other.parameters()], expected, atol=1e-4, rtol=1e-3)
    assert_close(target.gradient.sum(), sum(gradient.sum() for gradient in expected), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("profile", ["pong-a3c", "pong-feudal"])
def test_a_traced_agent_plays_as_the_plain_one_through_resets_and_new_weights(profile):
    def play(trace):
        settings = load.load_profile(load.locate(profile), [load.parse_assignment(f"agent.trace={trace}")])
        torch.manual_seed(0)
        env = make_env(replace(settings.env, max_steps=14), [0, 1])
        agent = make_agent(env.spaces, settings.agent)
        weights, player = FlatWeights(agent), Player(agent, env, seed=0)
        states = []
        with torch.inference_mode():
            for _ in range(30):
                weights.trainable.normal_(std=0.1)
                player.step(player.choose())
                states.append(player.state)
        return states

    assert_close(play(True), play(False))


@given(st.integers(16, 70), st.integers(1, 4), st.integers(1, 4), st.integers(0, 2), st.integers(1, 3), st.booleans())
def test_a_pooled_convolution_is_torchs_whether_acting_or_learning(side, kernel, stride, padding, pool, learning):
    layers = AgentSettings(convolutions=(Convolution(5, kernel, stride, padding, pool),), dense=())
    encoder = Encoder(Spaces((side, side + 1, 3), 2), layers)
    images, own = torch.rand(12, side, side + 1, 3), encoder.convolutions[0]
    convolved = torch.conv2d(images.permute(0, 3, 1, 2), own.weight, own.bias, stride, padding)
    expected = torch.max_pool2d(convolved, pool).relu().permute(0, 2, 3, 1).flatten(1)
    with torch.set_grad_enabled(learning):
        assert_close(encoder.encode(images), expected, atol=1e-5, rtol=0)
    assert encoder.size == expected.shape[1]


@torch.no_grad()
def test_feudals_worker_reads_its_last_action_within_an_episode_only():
    agent = make_agent(Spaces((4,), 2), AgentSettings("feudal", feudal=FeudalSettings(last_action=True)))
    seen, starts = torch.ones(2, 4), torch.tensor([False, True])
    _, state = agent.act(seen, torch.ones(2).bool(), agent.initial_state(2))
    left, right = (agent.act(seen, starts, agent.remember(state, torch.full((2,), n), None))[0] for n in (0, 1))
    assert not torch.allclose(left[0], right[0]) and torch.equal(left[1], right[1])
