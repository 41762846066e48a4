"""`resume` and `--from` keep all that the weights depend on, and change nothing else."""

import shutil

import numpy as np
import pytest
import torch
from in_process import new_run, profile_with
from torch.testing import assert_close

from rlaunch.algos.rollout import Rollout
from rlaunch.algos.standalone import ReplayBuffer
from rlaunch.common.errors import UserError
from rlaunch.config.agent_keys import keys_of, value_of, with_task_defaults
from rlaunch.config.load import amend, load_profile, locate, parse_assignment
from rlaunch.config.schema import ReplaySettings
from rlaunch.config.stored import public_settings
from rlaunch.envs.base import Spaces
from rlaunch.launch import warm_start
from rlaunch.runs.rundir import RunDir
from rlaunch.train import checkpoint
from rlaunch.train.leader import Leader
from rlaunch.train.player import Collector
from rlaunch.train.replay import Replay


@pytest.fixture(autouse=True)
def short_calibration(monkeypatch):
    monkeypatch.setattr("rlaunch.train.leader.CALIBRATION_STEPS", 20)


def saved_run(folder, profile):
    folder.mkdir()
    run = new_run(folder)
    run.profile.write(public_settings(profile))
    leader = Leader(run, profile)
    with torch.no_grad():
        leader.updater.weights.trainable.normal_()
    leader.save()
    return run, leader


def heir_of(source, folder, name, *settings):
    """The settings that `--from` changed, what it said, and a leader that has loaded the weights."""
    changes, said = [parse_assignment(setting) for setting in ("seed=1", *settings)], []
    asked = load_profile(locate(name), changes, tell=str)
    profile = warm_start.with_layers_of(source, asked, changes, said.append)
    folder.mkdir()
    run = new_run(folder)
    warm_start.copy_checkpoint(source, run, [])
    changed = {key for key in keys_of() if value_of(profile, key) != value_of(asked, key)}
    return changed, "".join(said), Leader(run, with_task_defaults(profile))


NORMALISING = "env.wrappers=[gymnasium.wrappers:NormalizeObservation]"


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("maze-icm", ["agent.convolutions=[{channels: 4, kernel: 3, pool: 2}]", "agent.curiosity.features=8"]),
        ("pong-a3c", ["agent.activation=elu", "env.size=[32, 48]", "env.frames=2"]),
        ("pong-a3c", ["env.atari_rows=[10, 200]", "env.atari.max_of_frames=true", "env.atari.full_actions=true"]),
        ("walk-feudal", ["agent.feudal.manager_memory=8", "agent.feudal.distance_weight=0.1"]),
        ("cartpole-ppo", ["agent.normalise=running", NORMALISING]),
        ("cartpole-r2d2", ["agent.reward_scale=3"]),
    ],
)
def test_from_takes_what_the_weights_need_and_nothing_else(tmp_path, name, older):
    unrelated = ("agent.gamma=0.5", "optimizer.learning_rate=0.5", "env.batch=3", "env.max_steps=9", "agent.ppo.clip=9")
    source, old = saved_run(tmp_path / "old", profile_with(name, *older, *unrelated))
    changed, said, heir = heir_of(source, tmp_path / "new", name)
    keys = [setting.partition("=")[0] for setting in older]
    assert changed == set(keys) and f"Taking {', '.join(keys)} from run" in said
    assert_close(heir.agent.state_dict(), old.agent.state_dict(), rtol=0, atol=0)


def test_with_from_the_command_line_wins_and_a_policy_carries_over_to_other_ways_of_learning(tmp_path):
    source, old = saved_run(tmp_path / "old", profile_with("maze-icm", "agent.normalise_rewards=true"))
    with pytest.raises(UserError, match="another network"):
        heir_of(source, tmp_path / "wider", "maze-icm", "agent={memory: 9}")
    changed, _, heir = heir_of(source, tmp_path / "plain", "maze-icm", "agent.curiosity.variant=none")
    assert not changed and torch.equal(heir.agent.policy.weight, old.agent.policy.weight)


def test_from_runs_no_wrapper_that_another_persons_run_names(tmp_path):
    source, _ = saved_run(tmp_path / "old", profile_with("cartpole-ppo", NORMALISING))
    foreign = RunDir(shutil.copytree(source.path, tmp_path / "received"))
    with pytest.raises(UserError, match=r"not made here.*env\.wrappers"):
        heir_of(foreign, tmp_path / "refused", "cartpole-ppo")
    assert heir_of(foreign, tmp_path / "new", "cartpole-ppo", NORMALISING)[0] == set()


@pytest.mark.parametrize(
    ("setting", "refusal"),
    [
        ("env.id=ALE/Boxing-v5", "cannot change the task.*--from run"), ("env.max_steps=50", "cannot change the task"),
        ("env.atari.noop_starts=9", "cannot change the task"), ("agent.activation=tanh", "weights of run depend on it"),
        ("agent.name=vtrace", "weights of run depend on it"), ("env.batch=3", None), ("agent.gamma=0.5", None),
        ("optimizer.name=adam", None), ("agent.curiosity.variant=action", None),
    ],
)  # fmt: skip
def test_a_resume_keeps_the_task_and_the_network(tmp_path, setting, refusal):
    before, run = profile_with("pong-a3c"), new_run(tmp_path)
    after = amend(before, [parse_assignment(setting)])
    if refusal:
        with pytest.raises(UserError, match=refusal):
            warm_start.resume_point(run, before, after, [])
    else:
        assert warm_start.resume_point(run, before, after, []).step == 0


def test_a_resume_with_more_steps_goes_on_at_the_rate_that_it_had(tmp_path):
    run, leader = saved_run(tmp_path / "old", profile_with("cartpole-ppo", "optimizer.anneal=true", "steps=1000"))
    leader.logger.count(800, [], {})
    leader.save()
    for _ in range(2):  # and so does a restart after that
        resumed = Leader(run, profile_with("cartpole-ppo", "optimizer.anneal=true", "steps=5000"))
        rates = [resumed.updater.learning_rate(step) for step in (800, 2900, 5000)]
        assert rates == pytest.approx([leader.updater.learning_rate(800) * share for share in (1, 0.5, 0)])
        resumed.logger.count(100, [], {})
        resumed.save()


def test_what_a_wrapper_has_learned_is_in_the_checkpoint_and_goes_on_in_the_next_worker_and_run(tmp_path):
    profile = profile_with("cartpole-ppo", NORMALISING, "clip_every_seconds=null")
    run, leader = saved_run(tmp_path / "old", profile)
    collector = Collector(run, profile, 0, "cpu")
    collector.play(collector.new_buffer(), 64, 0)
    leader.save()
    state = checkpoint.load_latest(run, print).wrapper_state
    _, _, heir = heir_of(run, tmp_path / "new", "cartpole-ppo")
    heir.save()
    assert state and state == checkpoint.load_latest(heir.run, print).wrapper_state
    restarted = Collector(run, profile, 0, "cpu").player.env.wrapper_state()
    assert largest_number(restarted) >= largest_number(state) > 10  # the count of observations


def largest_number(tree):
    parts = tree.values() if isinstance(tree, dict) else tree
    if isinstance(tree, dict | list):
        return max(map(largest_number, parts), default=0)
    return 0 if isinstance(tree, str) else tree


def random_rollout(length, width):
    flags, actions = torch.zeros(length + 1, width).bool(), torch.randint(2, (length, width))
    return Rollout(torch.randn(length + 1, width, 4), flags, actions, torch.randn(length, width), flags[1:], ())


@pytest.fixture
def carry_over(tmp_path):
    """Saves one buffer as an orderly stop does, and restores another as a resume does."""
    run, leader = saved_run(tmp_path / "old", profile_with("cartpole-r2d2"))

    def carry(buffer, new, *settings):
        leader.keep_replay("buffer", buffer)
        leader.save_replays()
        Leader(run, profile_with("cartpole-r2d2", *settings)).keep_replay("buffer", new)
        return run

    return carry


@pytest.mark.parametrize("rollouts", [0, 3, 30])
def test_prioritised_replay_goes_on_as_if_never_stopped(carry_over, rollouts):
    old, new = (Replay(ReplaySettings(100), Spaces((4,), 2), 2, 3, 3, seed=0) for _ in range(2))
    torch.manual_seed(0)
    for number in range(rollouts + 1):
        if number == rollouts:
            carry_over(old, new)
        rollout, priorities = random_rollout(3, 2), torch.rand(2)
        for replay in (old, new) if number == rollouts else (old,):
            replay.add(rollout, [replay.store(rollout, None)], priorities)
    assert_close(new.sample(50), old.sample(50), rtol=0, atol=0)


@pytest.mark.parametrize(("steps", "capacity", "kept"), [(7, 10**6, 7), (25, 30, 10), (25, 4, 4)])
def test_uniform_replay_keeps_its_latest_steps_in_a_buffer_of_any_size(carry_over, steps, capacity, kept):
    old, new = ReplayBuffer(10 if steps > 10 else capacity), ReplayBuffer(capacity)
    for step in range(steps):
        old.add(random_rollout(1, 1)._replace(rewards=torch.full((1, 1), step)))
    assert carry_over(old, new).replay.stat().st_size < 20_000
    torch.manual_seed(0)
    assert np.unique(new.sample(500).rewards).tolist() == list(range(steps - kept, steps))


def test_a_saved_buffer_that_no_longer_serves_is_left_out_and_named(carry_over, capsys):
    old, new = ReplayBuffer(10), ReplayBuffer(10)
    old.add(random_rollout(3, 1))
    run = carry_over(old, new, "agent.reward_scale=5")
    assert len(new) == 0 and "clipped or scaled otherwise" in capsys.readouterr().out
    run.replay.write_bytes(run.replay.read_bytes()[:-99])
    Leader(run, profile_with("cartpole-r2d2")).keep_replay("buffer", new)
    assert len(new) == 0 and "damaged" in capsys.readouterr().out
    carry_over(*(Replay(ReplaySettings(size), Spaces((4,), 2), 1, 3, 3, seed=0) for size in (100, 200)))
    assert "capacity" in capsys.readouterr().out
