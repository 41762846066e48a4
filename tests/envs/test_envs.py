import ale_py
import gymnasium
import numpy as np
import pytest
from documented import example
from PIL import Image

from rlaunch.common.errors import UserError
from rlaunch.config.load import load_profile
from rlaunch.envs.batch import Env, Game
from rlaunch.envs.make import make_env
from rlaunch.envs.observations import shrink
from rlaunch.envs.protocols import Rules, parse_id
from rlaunch.envs.settings import EnvSettings

gymnasium.register_envs(ale_py)


@pytest.mark.parametrize(
    ("env_id", "rules"),
    [
        ("PongDeterministic-v4", Rules("pong", (4,), 0)),
        ("pongdeterministic-V0", Rules("pong", (4,), 0.25)),
        ("Pong-v0", Rules("pong", (2, 3, 4), 0.25)),
        ("MontezumaRevengeNoFrameskip-v4", Rules("montezuma_revenge", (1,), 0)),
        ("SpaceInvadersDeterministic-v4", Rules("space_invaders", (3,), 0)),
        ("ALE/Breakout-v5", Rules("breakout", (4,), 0.25)),
        ("CartPole-v0", None),
    ],
)
def test_atari_ids(env_id, rules):
    assert parse_id(env_id) == rules


def test_pong_plays_as_gymnasiums_own_does():
    ours = make_env(EnvSettings("PongDeterministic-v4", atari_rows="pong-playfield"), [0])
    theirs = gymnasium.make("ALE/Pong-v5", repeat_action_probability=0, obs_type="grayscale")
    theirs.reset(seed=0)
    theirs.reset()
    score = length = 0
    for action in np.random.default_rng(0).integers(6, size=3000).tolist():
        step = ours.step([action])
        screen, reward, over, _, _ = theirs.step(action)
        score, length = score + reward, length + 1
        assert (step.rewards[0], step.terminated[0]) == (reward, over)
        if over:
            break
        assert np.array_equal(step.observations[0, ..., -1:], shrink(Image.fromarray(screen[34:194]), (42, 42)))
    assert step.episodes == [(0, score, length, {})] and score < -15


def test_shrinking_averages_areas():
    frame = np.array([[0, 100, 40, 40], [0, 100, 40, 40]], np.uint8)
    assert shrink(Image.fromarray(frame), (1, 2)).tolist() == [[[50], [40]]]


class Counter(Game):
    """Shows its step number, pays 10 a step, and ends after three."""

    actions = 2

    def reset(self):
        self.time = 0
        return np.zeros((1, 1, 1), np.uint8)

    def step(self, action):
        self.time += 1
        return np.full((1, 1, 1), self.time, np.uint8), 10.0, self.time == 3, False


def test_frames_stack_and_episodes_reset_in_the_same_step_with_their_raw_score():
    env, seen = Env([Counter()], frames=3), []
    for _ in range(6):
        step = env.step([0])
        seen.append((step.observations.ravel().tolist(), step.episodes))
    assert seen == [([0, 0, 1], []), ([0, 1, 2], []), ([0, 0, 0], [(0, 30.0, 3, {})])] * 2


def test_a_step_limit_truncates():
    step = Env([Counter()], frames=1, max_steps=1).step([0])
    assert (step.terminated[0], step.truncated[0], step.episodes) == (False, True, [(0, 10.0, 1, {})])


@pytest.mark.parametrize("env_id", ["Pong-v0", "CartPole-v1", "FrozenLake-v1", "rlaunch/DelayedWalk-v0"])
def test_a_seed_repeats_and_seeds_differ(env_id):
    env = make_env(EnvSettings(env_id), [1, 1, 2])
    history = np.stack([env.step([t % 2] * 3).observations.copy() for t in range(250)], 1)
    assert np.array_equal(history[0], history[1]) and not np.array_equal(history[0], history[2])


def test_a_users_own_image_environment(tmp_path, monkeypatch):
    (tmp_path / "own_game.py").write_text(
        "import gymnasium as gym, numpy as np\n"
        "class Game(gym.Env):\n"
        "    observation_space = gym.spaces.Box(0, 255, (3, 20, 30), np.uint8)\n"
        "    action_space = gym.spaces.Discrete(2, start=5)\n"
        "    def reset(self, **_): return np.full((3, 20, 30), 9, np.uint8), {}\n"
        "    def step(self, action): return self.reset()[0], action, False, False, {}\n"
        "gym.register('Own-v0', Game)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for env_id in ("own_game:Own-v0", "own_game:Game"):
        step = make_env(EnvSettings(env_id), [0]).step([1])
        assert step.observations.shape == (1, 42, 42, 2) and (step.observations == 9).all() and step.rewards == [6]


@pytest.mark.parametrize(("env_id", "message"), [("PongDeterminstic-v4", "PongDeterministic-v4")])
def test_an_unusable_id_is_explained(env_id, message):
    with pytest.raises(UserError, match=message):
        make_env(EnvSettings(env_id), [0])


def test_the_manuals_own_environment_plays_under_its_profile(tmp_path, monkeypatch):
    (tmp_path / "corridor.py").write_text(example("environments.md", "class Corridor"))
    (tmp_path / "corridor.yaml").write_text(example("environments.md", "{length: 10}"))
    monkeypatch.syspath_prepend(tmp_path)
    env = make_env(load_profile(tmp_path / "corridor.yaml").env, [0])
    assert [episode for _ in range(10) for episode in env.step([1]).episodes] == [(0, -10, 10, {})]
