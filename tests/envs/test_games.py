"""Doom, Mario and Procgen on their real emulators, and the augmentations."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from harness import eventually
from in_process import new_run, profile_with
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from rlaunch.common.errors import UserError
from rlaunch.envs.augment import make_augmenter, robot_columns
from rlaunch.envs.make import make_env
from rlaunch.envs.protocols import PROCGEN_SCORES
from rlaunch.envs.settings import EnvSettings, MarioSettings, ProcgenSettings
from rlaunch.runs import migrations
from rlaunch.train.environments import WorkerEnvs

pytestmark = pytest.mark.xdist_group("games")  # Procgen takes seconds to load, once in each process
LEFT, STAY, RIGHT = 1, 4, 7


def play(env, actions):
    return [episode for action in actions for episode in env.step([action] * len(env.envs)).episodes]


def procgen(game, seeds, augment="none", **options):
    return make_env(EnvSettings(game, frames=1, procgen=ProcgenSettings(**options), augment=augment), seeds)


@pytest.mark.parametrize(("name", "pose"), [("doom-sparse", (240, -176, 0)), ("Doom-Very-Sparse", (544, -672, 180))])
def test_doom_always_starts_where_the_paper_does(name, pose):
    env = make_env(EnvSettings(name, max_steps=10), [1])
    for _ in range(3):
        assert env.envs[0].pose() == pytest.approx(pose, abs=0.01)
        (episode,) = play(env, [0] * 10)
    env.close()
    assert episode.facts["cells"] >= 3 and episode.facts["success"] == 0


def test_doom_dense_starts_anywhere_and_ends_at_the_goal_or_in_525_steps():
    env = make_env(EnvSettings("doom-dense"), [1])
    game = env.envs[0]
    assert len({(game.reset(), game.pose()[:2])[1] for _ in range(30)}) > 8
    (timed_out,) = play(env, [3] * 525)
    game._start = (1040, -280, 270)
    game.reset()
    arrived = play(env, [0] * 12)[0]
    env.close()
    assert (timed_out.facts["rooms"], timed_out.facts["success"]) == (1, 0)
    assert arrived.facts["success"] == 1 and arrived.score > 0.99


def test_dooms_map_share_goes_on_in_the_games_of_a_later_worker(tmp_path, monkeypatch):
    monkeypatch.setattr("rlaunch.train.environments.FIRST_SAVE_SECONDS", 0)
    run, profile, shares = new_run(tmp_path), profile_with("doom-icm-sparse", "env.batch=1"), []
    for actions in ([0] * 10 + [1] * 6 + [0] * 20, []):
        with closing((envs := WorkerEnvs(run, profile, "worker-0", 0)).env) as env:
            first = env.envs[0].facts()["map_share"]
            play(env, actions)
            envs.observe(0)
            shares += [first, env.envs[0].facts()["map_share"]]
    assert shares[0] < shares[1] == shares[2]


def test_mario_runs_into_the_first_goomba_and_other_levels_differ():
    env = make_env(EnvSettings("mario-1-1"), [0])
    first = env.observations.copy()
    episode = play(env, [10] * 35)[0]
    assert env.spaces.actions == 14 and 250 < episode.facts["distance"] < 330
    assert (make_env(EnvSettings("SuperMarioBros-1-2-v0"), [0]).observations != first).mean() > 0.5


def mario(level, emulator, count=1):
    return make_env(EnvSettings(f"mario-{level}", mario=MarioSettings(emulator)), range(count))


@pytest.mark.parametrize(
    ("level", "actions"),
    [("1-1", [10] * 35), ("1-2", [12] * 40), ("1-3", [12] * 40), ("1-4", [12] * 40)],
    ids=["goomba", "underground", "pit", "lava"],
)
def test_both_of_marios_emulators_give_the_same_way_reward_and_death(level, actions):
    # nes-py misses the first frame's buttons, and shows the game's memory a frame late.
    old, new = (play(mario(level, emulator), [2, *actions])[0] for emulator in ("nes-py", "stable-retro"))
    assert new.facts["distance"] == pytest.approx(old.facts["distance"], abs=3) and old.facts["distance"] > 150
    assert new.score == pytest.approx(old.score, abs=3) and new.length == pytest.approx(old.length, abs=1)


def test_marios_games_share_one_core_without_disturbing_each_other():
    alone, together, other_level = mario("1-1", "stable-retro"), mario("1-1", "stable-retro", 2), None
    for action in np.random.default_rng(0).integers(10, 14, 40):
        one, both = alone.step([action]), together.step([6, action])
        assert (one.observations[0] == both.observations[1]).all() and one.rewards[0] == both.rewards[1]
        other_level = other_level or mario("8-4", "stable-retro")
    assert (both.observations[0] != both.observations[1]).any()


def test_a_game_stepped_alone_gives_the_frames_and_rewards_that_it_gives_in_a_batch():
    batch, alone = mario("1-1", "stable-retro"), mario("1-1", "stable-retro").envs[0]
    for action in [10, 11, 13] * 4:
        step, (frame, reward, over, cut) = batch.step([action]), alone.step(action)
        assert (step.observations[0, ..., -1:] == frame).all()
        assert (step.rewards[0], over, cut) == (reward, False, False)
    assert reward > 0 and (frame != alone.reset()).any()


def test_a_stored_mario_run_keeps_its_emulator():
    def emulator(**env):
        return migrations.profile({"version": 1, "env": env})["env"]["mario"]["emulator"]

    assert emulator(id="SuperMarioBros-1-2-v0") == "nes-py"
    assert emulator(id="mario-1-1", mario={"emulator": "stable-retro"}) == "stable-retro"


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "vizdoom", None)
    with pytest.raises(UserError, match=r"-m pip install '\.\[doom\]'"):
        make_env(EnvSettings("doom-dense"), [0])


def test_a_curious_doom_run_shows_its_map_and_leaves_no_engine_or_file(cli):
    def engines():
        return psutil.Process(cli.process("worker-0")["pid"]).children()

    scratch = cli.write("scratch/.keep", "").parent
    small = ["--set", "env.batch=2", "--set", "env.max_steps=30", "--set", "clip_every_seconds=1", "-w", 1]
    cli.up("doom-icm-sparse", *small, env={"TMPDIR": str(scratch)})
    status = cli.until(lambda status: status["metrics"].get("cells"))
    assert status["mean_return"] == pytest.approx(-30 * 4e-4), "the bonus is no part of the score"
    assert cli.dir().progress.read().scalars["curiosity_bonus"] > 0
    events = EventAccumulator(str(eventually(lambda: cli.dir().clips.exists() and cli.dir().clips)))
    eventually(lambda: "global/map" in events.Reload().Tags()["tensors"])

    old = engines()
    names = [words[words.index("+viz_instance_id") + 1] for words in (engine.cmdline() for engine in old)]
    cli.until_restarted("worker-0", cli.kill("worker-0", signal.SIGABRT))
    assert "most recent call first" in cli.dir().log("worker-0").read_text(), "a stall would show its stack"
    assert len(old) == 2 and not any(engine.is_running() for engine in old)
    cli.run("down")
    assert not [path for name in names for path in Path("/dev/shm").glob(f"*{name}")]
    assert os.listdir(cli.folder) == ["scratch"] and not list(scratch.glob("rlaunch-doom*"))
    assert cli.json("eval", "--episodes", 1)["metrics"]["rooms"] >= 1


@pytest.mark.parametrize("game", PROCGEN_SCORES)
def test_every_procgen_game_plays(game):
    env = procgen(game, [0])
    first = env.observations.copy()
    play(env, [RIGHT, 5, LEFT, 3, 3])
    assert env.spaces.shape == (64, 64, 3) and env.spaces.actions == 15 and first.std() > 5


def test_procgen_repeats_with_a_seed_and_keeps_to_its_levels():
    def first_frames(seed, **options):
        env = procgen("maze", [seed], **options)
        return [env.envs[0].reset().tobytes() for _ in range(12)]

    assert first_frames(1) == first_frames(1) != first_frames(2)
    two = set(first_frames(1, num_levels=2, start_level=5))
    assert len(two) == 2 and two.isdisjoint(first_frames(1, num_levels=2, start_level=7))
    with pytest.raises(UserError, match=r"Choose from: easy, hard\."):
        procgen("fruitbot", [0], distribution_mode="memory")


def test_a_procgen_episode_begins_in_the_step_that_ends_the_last():
    env = procgen("fruitbot", [0], num_levels=1)
    first, episodes = env.observations.copy(), []
    while len(episodes) < 2:
        episodes += (ended := play(env, [LEFT]))
        assert not ended or (env.observations == first).all()
    assert episodes[0] == episodes[1]


def test_recenter_follows_the_robot_at_test_time_too():
    plain, centred = procgen("fruitbot", [3]), procgen("fruitbot", [3], augment="recenter")
    columns = []
    for _ in range(8):
        for env in (plain, centred):
            play(env, [RIGHT])
        columns += robot_columns(plain.observations).tolist()
        assert robot_columns(centred.observations).tolist() == [64]
        assert centred.observations.sum() == plain.observations.sum() and centred.spaces.shape == (64, 128, 3)
    assert columns == sorted(columns) and columns[-1] > columns[0] + 5


def black_lines(name):
    """For each of many white images, its black rows and its black columns."""
    images = np.full((300, 64, 64, 3), 255, np.uint8)
    black = make_augmenter(name, 0, training=True)(images)[..., 0] == 0
    rows, columns = black.all(2), black.all(1)
    assert (images == 255).all() and (black == rows[:, :, None] | columns[:, None]).all()
    return rows, columns


def test_masks_have_their_published_shapes():
    rows, columns = black_lines("cutout")
    assert set(rows.sum(1)) == {4} and not columns.any() and (rows.argmax(1).min(), rows.argmax(1).max()) == (0, 45)
    rows, columns = black_lines("cross")
    assert set(rows.sum(1)) == {4} and set(columns.sum(1)) == {3}
    rows, columns = black_lines("randcrop")
    assert not rows.any() and set(columns.sum(1)) == set(range(0, 30, 2)) and (columns == columns[:, ::-1]).all()
    rows, columns = black_lines("randcuts")
    assert {(4, 0), (4, 3), (0, 28)} <= set(zip(rows.sum(1), columns.sum(1), strict=True))


def test_jitter_brightens_one_channel_and_never_wraps():
    images = np.full((20, 64, 64, 3), 220, np.uint8)
    change = make_augmenter("jitter", 0, training=True)(images).astype(int) - 220
    assert set(change.any((1, 2)).sum(1)) == {1} and (change.min(), change.max()) == (0, 35)


@pytest.mark.parametrize("name", ["cutout", "cross", "randcrop", "randcuts", "jitter"])
def test_augmentations_are_seeded_and_off_at_test_time(name):
    images = np.full((4, 64, 64, 3), 99, np.uint8)
    one, same, other = (make_augmenter(name, seed, training=True)(images).tobytes() for seed in (1, 1, 2))
    assert one == same != other and (make_augmenter(name, 1, training=False)(images) == 99).all()


def test_actors_never_import_torch():
    modules = "rlaunch.train.actor, rlaunch.train.events, rlaunch.envs.gym"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
