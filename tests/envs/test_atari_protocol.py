"""The field's Atari protocol, against Gymnasium's and ale-py's own."""

import ale_py
import gymnasium
import numpy as np
import pytest
from harness import LEAN
from PIL import Image

from rlaunch.envs.families import clips_rewards, normalised_score, protocol_of, unread_keys
from rlaunch.envs.make import make_env, make_plain_env
from rlaunch.envs.observations import shrink
from rlaunch.envs.protocols import RANDOM_AND_HUMAN, atari_roms
from rlaunch.envs.settings import AtariSettings, EnvSettings

gymnasium.register_envs(ale_py)


def whole_screen(env_id, colour=False, **protocol):
    return EnvSettings(env_id, size=(70, 80), frames=1, colour=colour, atari=AtariSettings(**protocol))


@pytest.mark.parametrize("colour", [False, True])
def test_a_frame_is_the_maximum_of_the_last_two_and_any_of_the_18_actions_can_be_taken(colour):
    ours = make_env(whole_screen("AsteroidsDeterministic-v4", colour, max_of_frames=True, full_actions=True), [0])
    options = {"repeat_action_probability": 0, "frameskip": 1, "full_action_space": True}
    theirs = gymnasium.make("ALE/Asteroids-v5", obs_type="rgb" if colour else "grayscale", **options)
    theirs.reset(seed=0)
    theirs.reset()
    flickers = 0
    assert ours.spaces.actions == 18
    for action in np.random.default_rng(0).integers(18, size=150).tolist():
        screens, rewards, *_ = zip(*(theirs.step(action) for _ in range(4)), strict=True)
        step, pooled = ours.step([action]), np.maximum(*screens[2:])
        assert np.array_equal(step.observations[0], shrink(Image.fromarray(pooled), (70, 80), colour))
        assert step.rewards[0] == sum(rewards)
        flickers += not np.array_equal(pooled, screens[3])
    assert flickers > 100


def test_the_gymnasium_environment_of_a_trained_policy_has_the_same_frames_and_actions():
    settings = whole_screen("AsteroidsDeterministic-v4", colour=True, max_of_frames=True, full_actions=True)
    ours, plain = make_env(settings, [0]), make_plain_env(settings)
    plain.reset()
    for action in range(18):
        assert np.array_equal(ours.step([action]).observations[0], ours.observer.frame(plain.step(action)[0]))


def test_a_game_starts_after_a_seeded_number_of_no_op_frames():
    def starts(seed):
        game = make_env(whole_screen("ALE/Breakout-v5", noop_starts=4), [seed]).envs[0]
        return [game.reset() is not None and game._ale.getEpisodeFrameNumber() for _ in range(25)]

    assert set(starts(0)) == {1, 2, 3, 4} and starts(0) == starts(0) != starts(1)


@pytest.mark.parametrize(("life_signal", "ends"), [(False, 1), (True, 5)])
def test_a_lost_life_ends_an_episode_for_learning_but_not_for_the_score(life_signal, ends):
    env, random = make_env(whole_screen("ALE/Breakout-v5", life_signal=life_signal), [0]), np.random.default_rng(0)
    for _ in range(2):
        steps = [env.step(random.integers(4, size=1))]
        while not steps[-1].episodes:
            steps.append(env.step(random.integers(4, size=1)))
        assert sum(step.terminated[0] for step in steps) == ends
        assert steps[-1].episodes == [(0, sum(step.rewards[0] for step in steps), len(steps), {})]


def test_human_normalised_scores_cover_the_57_games():
    assert len(RANDOM_AND_HUMAN) == 57 and RANDOM_AND_HUMAN.keys() <= atari_roms().keys()
    assert normalised_score(EnvSettings("ALE/SpaceInvaders-v5"), (148 + 1668.7) / 2) == pytest.approx(0.5)
    assert normalised_score(EnvSettings("PongDeterministic-v4"), 14.6) == 1
    assert normalised_score(EnvSettings("ALE/Tetris-v5"), 3) is None


def test_the_protocol_is_named():
    assert protocol_of(EnvSettings("Pong-v4", max_steps=1000, atari_rows="pong-playfield")) == (
        "no sticky actions, no no-op starts, the minimal action set, an action repeat of 2 to 4, a cropped screen, "
        "games cut off at 1,000 steps"
    )
    everything = whole_screen("ALE/Pong-v5", max_of_frames=True, noop_starts=30, full_actions=True, life_signal=True)
    assert protocol_of(everything) == (
        "sticky actions of 0.25, up to 30 no-op starts, all 18 actions, an action repeat of 4, the maximum of the last "
        "two frames, a signal at each lost life, whole games of up to 108,000 frames"
    )
    assert protocol_of(EnvSettings("CartPole-v1")) is None


def test_eval_and_compare_give_the_human_normalised_score_and_name_the_protocol(cli):
    settings = ("--set=agent.name=random", "--set=env.batch=1", "--steps=2000", "-w", 1, "--mode=child")
    cli.run("up", "atari", "-e", "ALE/Breakout-v5", *LEAN, *settings)
    played, (group,) = cli.json("eval", "--episodes", 2), cli.json("compare")["groups"]
    assert played["normalised"] == pytest.approx((played["mean_return"] - 1.7) / (30.5 - 1.7))
    assert group["human_normalised"] == pytest.approx((group["final_return"] - 1.7) / (30.5 - 1.7))
    assert played["protocol"] == group["protocol"] and "up to 30 no-op starts" in group["protocol"]
    table = " ".join(cli.run("compare", "--markdown").stdout.split())
    assert "human-normalised" in table and f"The protocol: {group['protocol']}." in table


@pytest.mark.parametrize(("training", "first_cuts"), [(True, [10, 2, 4, 6]), (False, [10] * 4)])
def test_staggered_games_get_out_of_step_and_report_only_whole_episodes(training, first_cuts):
    env = make_env(EnvSettings("ALE/Enduro-v5", max_steps=10, stagger=8), range(4), training=training)
    steps = [env.step([0] * 4) for _ in range(19)]
    for slot, first in enumerate(first_cuts):
        assert [count for count, step in enumerate(steps, 1) if step.truncated[slot]] == list(range(first, 20, 10))
    assert [episode.length for step in steps for episode in step.episodes] == [10] * 4


@pytest.mark.parametrize(
    ("game", "rows", "seen"),
    [
        ("Pong", None, (0, 210)),
        ("Pong", "pong-playfield", (34, 194)),
        ("MsPacman", "pong-playfield", (0, 210)),
        ("AirRaid", None, (0, 250)),
    ],
)
def test_a_screen_is_cropped_only_on_request_and_pongs_crop_stays_with_pong(game, rows, seen):
    env = make_env(EnvSettings(f"ALE/{game}-v5", atari_rows=rows, frames=1), [0])
    screen = env.envs[0]._ale.getScreenGrayscale()
    assert np.array_equal(env.observations[0], shrink(Image.fromarray(screen[slice(*seen)]), (42, 42)))
    assert seen == (34, 194) or len(screen) == seen[1]


def test_only_atari_clips_rewards_and_reads_its_protocol():
    pong = EnvSettings("PongDeterministic-v4")
    assert clips_rewards(pong) and not {"atari", "atari_rows", "size"} & unread_keys(pong).keys()
    for other in map(EnvSettings, ("CartPole-v1", "mine:Task", "doom-dense", "mario-1-1", "coinrun", "Hopper-v5")):
        assert not clips_rewards(other) and {"atari", "atari_rows"} <= unread_keys(other).keys()
    assert "size" in unread_keys(EnvSettings("CartPole-v1")) and "size" not in unread_keys(EnvSettings("mine:Task"))
