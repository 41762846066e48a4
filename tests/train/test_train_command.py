"""`rlaunch train`, the settings that it chooses, and the agents and features that it leads to."""

import gymnasium
import numpy as np
import pytest
import torch
from harness import LEAN
from in_process import new_run

from rlaunch.algos.curiosity import whole_loss
from rlaunch.algos.make import make_agent
from rlaunch.algos.rollout import Rollout
from rlaunch.algos.settings import BUILT_IN_AGENTS, AgentSettings
from rlaunch.api import load_policy
from rlaunch.common.errors import UserError
from rlaunch.config import document, load
from rlaunch.config.agent_keys import with_task_defaults
from rlaunch.config.schema import ReplaySettings
from rlaunch.config.stored import stored_profile
from rlaunch.envs.base import Spaces
from rlaunch.launch import chosen
from rlaunch.train.environments import describe
from rlaunch.train.leader import TrainingOver
from rlaunch.train.player import Collector
from rlaunch.train.replay import Replay, Replayed
from rlaunch.train.synchronous import SynchronousWorker
from rlaunch.train.traced import TracedBackward
from rlaunch.train.weights import Updater


class Doors(gymnasium.Env):
    """The higher the door, the more it pays. Some are locked in each episode, and trying one of those is an error."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(5)

    def __init__(self, scale=1.0):
        self._scale = scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._open = self.np_random.permutation(5) < 2
        return np.zeros(1, np.float32), {}

    def action_masks(self):
        return self._open

    def step(self, action):
        assert self._open[action], "a locked door was tried"
        return np.zeros(1, np.float32), self._scale * float(action == np.flatnonzero(self._open).max()), True, False, {}


def profile_for(env_id, *settings, text="{}"):
    changes = [load.parse_assignment(setting) for setting in (f"env.id={env_id}", "seed=0", *settings)]
    nodes = chosen.with_choices([document.parse(text.encode(), "mine.yaml")], changes, str, ends=True)
    return with_task_defaults(load.bind_profile(nodes, changes))


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(chosen, "where_it_trains", lambda *_: ())
    monkeypatch.setattr(chosen, "_described", lambda env: chosen.Task(**describe(chosen.json.loads(env))))
    monkeypatch.setattr("rlaunch.train.leader.CALIBRATION_STEPS", 100)


def test_the_choice_follows_the_spaces_and_the_budget_and_lies_under_what_the_user_gives():
    cart, short = profile_for("CartPole-v1"), profile_for("CartPole-v1", "steps=5000", "target_return=null")
    assert (cart.agent.name, cart.target_return, cart.steps) == ("ppo", 475, chosen.STEPS_TO_THRESHOLD)
    assert short.target_return is None and short.agent.rollout < cart.agent.rollout
    pendulum = profile_for("Pendulum-v1", "agent.dense=[7]", text="optimizer: {learning_rate: 0.5}")
    assert (pendulum.steps, pendulum.agent.dense, pendulum.optimizer.learning_rate) == (chosen.STEPS, (7,), 0.5)
    assert profile_for("rlaunch/SparseMaze-v0").agent.convolutions != cart.agent.convolutions
    assert cart.agent.curiosity.count_weight == pendulum.agent.curiosity.count_weight == 0
    assert profile_for("MountainCar-v0").agent.curiosity.count_weight == 1, "its random steps all cost that"
    assert profile_for("MountainCarContinuous-v0").agent.curiosity.count_weight == 0.9, "nothing paid towards its 90"
    with pytest.raises(UserError, match=r"sac needs Box actions.*one of 2 actions"):
        profile_for("CartPole-v1", "agent.name=sac")
    slow = chosen.Task(**describe({"id": "Pendulum-v1"}))._replace(step_seconds=0.1)
    assert [chosen.agent_for(slow._replace(action_kind=kind)) for kind in ("box", "discrete", "multi_binary")] == [
        "sac", "dqn", "ppo",
    ]  # fmt: skip


def test_the_choice_is_the_default_of_a_profile_unless_its_agent_comes_with_a_version(tmp_path):
    def loaded(text):
        (tmp_path / "mine.yaml").write_text(text)
        profile = load.load_profile(tmp_path / "mine.yaml", choose=chosen.with_choices)
        return profile.agent.name, profile.agent.gamma, profile.optimizer.name

    own = "env: {id: CartPole-v1}\nagent: {gamma: 0.5}\n"
    assert loaded(own) == ("ppo", 0.5, "soap")
    assert loaded(own + "version: 1") == loaded(own + "version: 2") == ("a3c", 0.5, "adam")
    assert loaded(own + "extend: cartpole-ppo") == ("ppo", 0.5, "adam")
    assert loaded(own + "version: 1\nextend: pendulum-ppo") == ("ppo", 0.5, "soap")


def test_keys_that_need_the_choice_are_not_refused_before_it_is_made():
    changes = [load.parse_assignment(f"agent.ppo.{key}") for key in ("minibatches=32", "normalise_over=minibatch")]
    assert load.load_outline(load.locate("atari"), changes).agent.ppo.minibatches == 32
    with pytest.raises(UserError, match="would change nothing"):
        load.load_outline(load.locate("pong-a3c"), changes)


def test_papers_keep_their_settings_and_any_atari_game_gets_the_usual_protocol():
    for name, path in load.available().items():
        if name.endswith(("-paper", "-classic")):
            assert load.load_profile(path, choose=chosen.with_choices) == load.load_profile(path)
    trained, shipped = profile_for("ALE/Pong-v5"), load.load_profile(load.locate("atari"), choose=chosen.with_choices)
    assert (trained.env, trained.agent) == (shipped.env, with_task_defaults(shipped).agent)
    assert (trained.env.size, trained.env.colour, trained.env.atari.noop_starts) == ((70, 80), False, 30)
    replayed = profile_for("ALE/Pong-v5", "agent.name=dqn")
    assert replayed.env == trained.env and replayed.agent.dqn.bins > 1 and replayed.agent.normalises_rewards


def steps_of_ppo(folder, profile):
    """Until its goal."""
    folder.mkdir()
    worker = SynchronousWorker(new_run(folder), profile, 0)
    with pytest.raises(TrainingOver):
        worker.train()
    return worker.leader.tally.step, worker.leader.logger.mean_return


def test_the_size_of_the_rewards_does_not_matter(tmp_path):
    steps = set()
    for scale in (0.001, 1000):
        settings = (f"env.options.scale={scale}", f"target_return={0.9 * scale}", "steps=6000", "return_window=100")
        step, score = steps_of_ppo(tmp_path / str(scale), profile_for(f"{__name__}:Doors", *settings))
        assert score >= 0.9 * scale
        steps.add(step)
    assert max(steps) <= 1.25 * min(steps)


def test_ppo_recalls_a_cue_with_memory_and_stays_at_chance_without(tmp_path):
    task = ("rlaunch/Recall-v0", "env.options.delay=2", "steps=20000", "target_return=0.9", "return_window=100")
    step, score = steps_of_ppo(tmp_path / "with", profile_for(*task, "agent.memory=16"))
    assert score >= 0.9 and steps_of_ppo(tmp_path / "without", profile_for(*task, f"steps={step}"))[1] < 0.4


@pytest.mark.parametrize("name", sorted(BUILT_IN_AGENTS.keys() - {"sac"}))
def test_every_agent_gets_settings_takes_only_legal_actions_and_has_a_finite_loss_with_masks(tmp_path, name):
    collector = Collector(new_run(tmp_path), profile_for(f"{__name__}:Doors", f"agent.name={name}"), 0, "cpu")
    agent = collector.agent
    agent.epsilon = agent.epsilon and 0.5
    buffer = collector.new_buffer()
    collector.play(buffer, buffer.steps_left, 0)
    rollout = buffer.rollout("cpu")
    is_locked = rollout.observations[:-1, :, -5:] == 0
    assert is_locked.any() and (rollout.outputs[..., :5][is_locked] < -1e6).all()
    if name != "ppo":  # whose loss the test of the rewards' size has
        loss, scalars = whole_loss(agent, rollout)
        assert abs(loss) < 100 and scalars.get("entropy", 0) <= np.log(2) + 1e-5


@pytest.mark.parametrize(("name", "kind", "curiosity"), [("sac", "box", "none"), ("dqn", "discrete", "action")])
def test_an_off_policy_agent_learns_from_replay_of_steps_that_a_time_limit_cuts_off(tmp_path, name, kind, curiosity):
    small = ("agent.dense=[16]", "agent.gamma=0.5", "learner.batch=32", "replay.warm_up=100", "replay.ratio=8")
    own = (f"agent.name={name}", f"agent.curiosity.variant={curiosity}", f"env.options.kind={kind}")
    profile = profile_for("cued:Cued", *own, *small, "optimizer.learning_rate=0.01", "optimizer.name=adam")
    collector = Collector(new_run(tmp_path), profile, 0, "cpu")
    agent, scores = collector.agent, []
    agent.epsilon = agent.epsilon and 0.2
    updater, source = Updater(agent, profile.optimizer), Replayed(agent, profile, 1)
    while len(scores) < 200 or np.mean(scores[-200:]) < 0.7 * 500:
        assert updater.updates < 1500
        buffer = collector.new_buffer()
        scores += [episode.score for episode in collector.play(buffer, buffer.steps_left, 0)]
        collector.statistics.add(collector.statistics.measure(rollout := buffer.rollout("cpu")))
        source.add(collector, rollout)
        while batch := source.take():
            updater.weights.gradient.zero_()
            whole_loss(agent, batch)[0].backward()
            updater.apply(updater.weights.gradient, 0)


def test_each_part_of_sacs_loss_reaches_only_its_own_weights(tmp_path):
    collector = Collector(new_run(tmp_path), profile_for("Pendulum-v1", "agent.name=sac"), 0, "cpu")
    collector.play(buffer := collector.new_buffer(), buffer.steps_left, 0)
    for term, reached in (("value_loss", {"critics"}), ("policy_loss", {"actor"})):
        collector.agent.zero_grad()
        collector.agent.loss(buffer.rollout("cpu"))[1][term].backward()
        assert {name.split(".")[0] for name, p in collector.agent.named_parameters() if p.grad is not None} == reached


def test_sacs_targets_sum_the_rewards_to_the_end_of_the_sequence_or_of_the_episode():
    agent = make_agent(Spaces((1,), 1, "box"), AgentSettings(name="sac", gamma=0.5, normalise_rewards=False))
    agent._soft_values = lambda observations: 8 * observations[:, 0]
    agent.critics.forward = lambda features, actions: actions.new_zeros(*actions.shape[:-1], 2)
    starts, truncated = torch.zeros(3, 3).bool(), torch.zeros(2, 3).bool()
    starts[1, 1:] = truncated[0, 2] = True  # one goes on, one terminates, and one is cut off where the value is 16
    rollout = Rollout(torch.ones(3, 3, 1), starts, torch.zeros(2, 3, 1), torch.ones(2, 3), truncated, ())
    errors = agent.loss(rollout._replace(final_observations=torch.tensor([[2.0]])))[1]["priorities"]
    assert (2 * errors.square()).tolist() == pytest.approx([3.5**2 + 5**2, 1 + 5**2, 9**2 + 5**2])


@pytest.mark.parametrize(("name", "task"), [("sac", "Pendulum-v1"), ("dqn", "CartPole-v1")])
def test_a_recorded_gradient_of_replayed_steps_is_the_plain_one(tmp_path, name, task):
    profile = profile_for(task, f"agent.name={name}", "env.max_steps=9", "replay.warm_up=200", "learner.batch=8")
    collector = Collector(new_run(tmp_path), profile, 0, "cpu")
    updater, source = Updater(collector.agent, profile.optimizer), Replayed(collector.agent, profile, 1)

    def backward(batch):
        whole_loss(collector.agent, batch)[0].backward()
        return {}

    traced = TracedBackward(backward)
    while updater.updates < 30:
        collector.play(buffer := collector.new_buffer(), buffer.steps_left, 0)
        source.add(collector, buffer.rollout("cpu"))
        while batch := source.take():
            gradients = []
            for way in (backward, traced):
                torch.manual_seed(updater.updates)
                updater.weights.gradient.zero_()
                way(batch)
                gradients.append(updater.weights.gradient.clone())
            torch.testing.assert_close(*gradients)
            updater.apply(gradients[0], 0)
    recordings = [recording for recording, _ in traced._recordings.values()]
    assert len(recordings) > 1 and not all(recording.obstacles for recording in recordings)


def test_replay_without_priorities_draws_evenly_from_all_that_is_whole():
    replay, flags = (
        Replay(ReplaySettings(20, priority_exponent=0), Spaces((1,), 2), 1, 1, 1, 0),
        torch.zeros(2, 1).bool(),
    )
    for step in range(50):  # each has two frames of its own, so ten fit
        seen = torch.full((2, 1, 1), float(step))
        rollout = Rollout(seen, flags, flags[1:].long(), seen[1:, 0], flags[1:], ())
        replay.add(rollout, [replay.store(rollout, None)], torch.rand(1))
    batch = replay.sample(5000)
    steps, counts = batch.rewards.unique(return_counts=True)
    assert steps.tolist() == list(range(40, 50)) and counts.min() > 400 and (batch.weights == 1).all()
    assert torch.equal(batch.observations[0, :, 0], batch.rewards[0])


def test_train_says_what_it_chose_and_sac_learns_pendulum_and_plays_it_in_a_plain_loop(cli):
    small = ("agent.dense=[32, 32]", "agent.gamma=0.95", "learner.batch=128", "replay.ratio=16", "return_window=8")
    settings = [f"--set={setting}" for setting in (*small, "optimizer.learning_rate=5e-3", "target_return=-400")]
    done = cli.run(
        "train", "Pendulum-v1", "--agent", "sac", *LEAN, *settings, "--mode=child", "--seed=0", "--steps=60k"
    )
    assert "Chose sac" in done.text and "It ends at a mean return of -400" in done.text
    assert "reached a mean return of -400" in done.text
    run = cli.dir("Pendulum-v1")
    assert run.replay.exists()
    policy, env, returns = load_policy(run.path, trust=True), gymnasium.make("Pendulum-v1"), np.zeros(10)
    for episode in range(len(returns)):
        observation, _ = env.reset(seed=episode)
        policy.reset()
        for _ in range(200):
            observation, reward, *_ = env.step(policy.act(observation, greedy=True))
            returns[episode] += reward
    assert returns.mean() > -700  # random play gives -1,200

    printed = cli.write("p.yaml", cli.run("train", "Pendulum-v1", "--from", "Pendulum-v1", "--print").stdout)
    heir = load.load_profile(printed).agent
    assert (heir.name, heir.dense) == ("sac", stored_profile(run).agent.dense)
    assert "No environment has the id" in cli.refused("train", "Pendulun-v1")
