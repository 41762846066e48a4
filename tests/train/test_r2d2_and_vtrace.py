"""Central inference, V-trace, R2D2 and its replay buffer."""

import json
import shutil
import signal
import time

import numpy as np
import psutil
import pytest
import torch
from harness import LEAN, RLAUNCH, TESTS, eventually
from hypothesis import given
from hypothesis import strategies as st
from in_process import profile_with

from rlaunch.algos import losses
from rlaunch.algos.make import make_agent
from rlaunch.algos.r2d2 import priorities
from rlaunch.algos.rollout import Rollout
from rlaunch.config.schema import ReplaySettings
from rlaunch.config.stored import stored_profile
from rlaunch.envs.base import Spaces
from rlaunch.envs.make import make_env
from rlaunch.train import checkpoint
from rlaunch.train.central import Inference
from rlaunch.train.replay import Replay, Replayed
from rlaunch.train.transport import Observed


def column(*values):
    return torch.tensor(values)[:, None]


NEVER = column(False, False, False)


def test_vtrace_agrees_with_a_worked_example():
    # The errors are 1 + 1 - 1 = 1, 0 + 2 - 2 = 0 and 2 + 1 - 4 = -1.
    ratios = column(1.0, 0.5, 0.5)
    corrections, credit = losses.vtrace(
        column(1.0, 0, 2), column(1.0, 2, 4, 2), column(0.5, 0.5, 0.5), NEVER, ratios, ratios
    )
    assert corrections.flatten().tolist() == [0.9375, -0.125, -0.5]
    assert (ratios * credit).flatten().tolist() == [0.9375, -0.125, -0.5]
    _, credit = losses.vtrace(column(1.0, 0, 2), column(1.0, 2, 4, 2), column(0.5, 0.5, 0.5), NEVER, ratios, 0 * ratios)
    assert credit.flatten().tolist() == [1, -0.25, -1]


@given(st.integers(0, 10**6), st.integers(1, 12))
def test_vtrace_on_policy_is_the_n_step_return(seed, length):
    torch.manual_seed(seed)
    rewards, values, ended = torch.randn(length, 3), torch.randn(length + 1, 3), torch.rand(length, 3) < 0.3
    ends = (0.9 * ~ended, ended & (torch.rand(length, 3) < 0.5))
    corrections, credit = losses.vtrace(rewards, values, *ends, torch.ones(length, 3), torch.ones(length, 3))
    torch.testing.assert_close(values[:-1] + corrections, losses.n_step_returns(rewards, values, *ends, length))
    torch.testing.assert_close(credit, corrections)


def test_n_step_returns_agree_with_worked_examples():
    rewards, values = column(1.0, 2, 4), column(8.0, 16, 32, 64)
    assert losses.n_step_returns(rewards, values, column(0.5, 0.5, 0.5), NEVER, 2).flatten().tolist() == [10, 20, 36]
    assert losses.n_step_returns(rewards, values, column(0.5, 0, 0.5), NEVER, 2).flatten().tolist() == [2, 2, 36]
    cut = losses.n_step_returns(rewards, values, column(0.5, 0, 0.5), column(False, True, False), 2)
    assert cut.flatten().tolist() == [9, 16, 36]


@given(st.floats(-1e4, 1e4, width=32))
def test_rescaling_can_be_undone(value):
    assert losses.unscale(losses.rescale(torch.tensor(value))).item() == pytest.approx(value, rel=1e-5, abs=1e-5)


def r2d2_with(*settings):
    return profile_with("cartpole-r2d2", *settings)


def test_r2d2s_targets_priorities_and_exploration_agree_with_worked_examples():
    agent = make_agent(Spaces((1,), 2), r2d2_with("agent.gamma=0.5", "agent.r2d2.burn_in=0").agent)
    step = Rollout(None, column(True, False), column(0), column(4.0), column(False), ())
    q, target_q = torch.tensor([[[0.5, 9]], [[1.0, 0]]]), torch.tensor([[[0.0, 0]], [[2.008, 7]]])
    # The online network picks action 0, where the target says h(8). So the target is h(4 + 8 / 2).
    assert agent.td_errors(step, q, target_q).item() == pytest.approx(2.008 - 0.5, abs=1e-5)
    assert priorities(column(1.0, -4, 1), 0.9).item() == pytest.approx(0.9 * 4 + 0.1 * 2)
    np.testing.assert_allclose(agent.exploration_rates(3), [0.4, 0.4**2.5, 0.4**4])


class Actor:
    def __init__(self, profile, index):
        self.env, self.request = make_env(profile.env, [index, index + 10]), Observed(index, 7, 0, [], [], [], [])

    def ask(self, inference):
        return inference.accept(bytes([self.request.actor]), self.request, self.env.observations.copy().data)

    def act(self, answer):
        step = self.env.step(answer.actions)
        outcome = (step.rewards.tolist(), (step.terminated | step.truncated).tolist(), step.truncated.tolist())
        self.request = Observed(self.request.actor, 7, answer.serial + 1, *outcome, [])


MAZE = ("env.id=rlaunch/SparseMaze-v0", "env.size=[12,24]", "env.options.noise=true", "env.max_steps=11")
SMALL = (*MAZE, "env.frames=3", "env.batch=2", "agent.r2d2.evaluation_envs=0", "agent.rollout=4", "replay.warm_up=20")


def served(profile, count):
    torch.manual_seed(0)
    actors = [Actor(profile, index) for index in range(count)]
    agent = make_agent(actors[0].env.spaces, profile.agent)
    return agent, actors, Inference(agent, 2, max_wait=0.05, seed=0)


@pytest.mark.parametrize("burn_in", [0, 3, 6])
def test_replay_gives_back_what_was_acted_on_even_after_its_ring_wraps(burn_in):
    profile = r2d2_with(*SMALL, f"agent.r2d2.burn_in={burn_in}", "replay.capacity=150", "learner.batch=4")
    agent, actors, inference = served(profile, 3)
    source, random, acted, batches = Replayed(agent, profile, 3), np.random.default_rng(0), {}, 0
    for _ in range(60):
        for actor in random.choice(actors, random.integers(1, 4), replace=False):  # batches of every size
            if rollout := actor.ask(inference).rollout:
                source.add(inference.streams[actor.request.actor], rollout)
        for sender, answer in inference.answer(0):
            stream = inference.streams[sender[0]]
            acted |= {o.tobytes(): q for o, q in zip(stream.observations, stream.choice.outputs, strict=True)}
            actors[sender[0]].act(answer)
        while batch := source.take():
            batches += 1
            expected = [[acted[o.numpy().tobytes()] for o in row] for row in batch.observations[burn_in:]]
            np.testing.assert_allclose(agent.q_values(agent.online, batch).detach(), expected, atol=1e-4)
            source.note_loss(scalars := agent.loss(batch)[1])
    assert batches > 20 and scalars["replay_ratio"] == pytest.approx(4, rel=0.1)
    assert source.replay.frames.nbytes == 150 * 12 * 24


def test_replay_samples_by_priority_and_weighs_against_it():
    replay = Replay(ReplaySettings(100, priority_exponent=0.5, importance_exponent=0.5), Spaces((1,), 2), 1, 1, 1, 0)
    flags = torch.zeros(2, 2).bool()
    rollout = Rollout(torch.zeros(2, 2, 1), flags, torch.tensor([[0, 1]]), torch.zeros(1, 2), flags[:1], ())
    replay.add(rollout, [replay.store(rollout, None)], torch.tensor([1.0, 16]))
    batch = replay.sample(4000)
    assert batch.actions.float().mean() == pytest.approx(0.8, abs=0.02)
    torch.testing.assert_close(batch.weights, 1 - 0.5 * batch.actions[0])
    replay.reprioritise(torch.ones(4000))
    assert replay.sample(4000).actions.float().mean() == pytest.approx(0.5, abs=0.03)


def test_requests_wait_a_bounded_time_and_a_repeated_one_gets_the_same_answer():
    _, actors, inference = served(r2d2_with(*SMALL), 4)
    for actor in actors:
        actor.ask(inference)
    first = inference.answer(0)[0]
    assert inference.seconds_to_wait() is None and actors[0].ask(inference).steps == 0
    assert 0 < inference.seconds_to_wait() <= 0.05
    time.sleep(0.05)
    assert inference.seconds_to_wait() == 0 and inference.answer(0) == [first]


def test_the_learner_in_bfloat16_is_close_to_float32():
    agent, _, _ = served(r2d2_with(*SMALL), 1)
    observations, encoder = torch.randint(256, (2, 2, *agent.spaces.shape), dtype=torch.uint8), agent.online.encoder
    exact, encoder.mixed_precision = encoder(observations), True
    assert encoder(observations).dtype == torch.float32 and 0 < (encoder(observations) - exact).abs().max() < 0.05


def test_a_buffer_that_cannot_fit_is_refused_with_one_that_would(cli):
    refusal = cli.refused("up", "pong-r2d2", "--set", "replay.capacity=1e11")
    fitting = int(refusal.rpartition("replay.capacity=")[2].strip(". \n"))
    assert 0 < fitting * 1600 < psutil.virtual_memory().total and cli.json("status") == []


RECALL = ["cartpole-r2d2", *LEAN, "-e", "rlaunch/Recall-v0", "-w", 1, "--seed", 0, "--set", "return_window=100"]
RECALL += ["--set", "env.options.delay=2", "--set", "env.batch=32", "--set", "agent.r2d2.evaluation_envs=8"]


def test_r2d2_solves_a_memory_task_that_it_fails_with_its_state_cut(cli):
    solved = cli.json("up", *RECALL, "--set", "target_return=0.95", "--mode", "child", "--steps", 60_000)
    assert solved["mean_return"] >= 0.95
    run = cli.dir(solved["name"])
    frames = checkpoint.load_replay(run, stored_profile(run), solved["step"])["learner"]["by_frame"][0]
    assert len(frames) > 0.7 * min(solved["step"], 50_000), "the buffer is kept for a resume"
    cut = cli.json("up", *RECALL, "--set", "agent.r2d2.recurrent=false", "--mode", "child", "--steps", solved["step"])
    assert cut["mean_return"] < 0.5


def test_actors_and_the_learner_come_and_go_and_the_learner_is_traced(cli):
    quick = ["--set", "supervision.stall_timeout=6", "--set", "checkpoints.every_seconds=1"]
    cli.up("pong-vtrace", *LEAN, *quick, "-w", 2, "--set", "env.batch=2", "--set", "learner.batch=2")
    actor = psutil.Process(cli.process("actor-1")["pid"])
    assert actor.environ()["CUDA_VISIBLE_DEVICES"] == "" and not any("torch" in m.path for m in actor.memory_maps())
    frozen = cli.kill("actor-0", signal.SIGSTOP)
    cli.until_advanced()
    assert cli.until_advanced()["by_name"]["actor-0"]["pid"] == frozen, "the other goes on without it"
    cli.until_restarted("actor-0", frozen)
    eventually(lambda: cli.dir().saved_steps()[0])
    cli.until_restarted("learner", cli.kill("learner"))
    cli.run("scale", "--workers", 3)
    assert cli.until_advanced()["by_name"]["actor-1"]["pid"] == actor.pid
    trace = cli.run("profile", "run", "learner", "--torch", "--seconds", 1).stdout.strip()
    with open(trace) as file:
        assert "aten::convolution_backward" in {event.get("name") for event in json.load(file)["traceEvents"]}
    assert all(share > 0 for share in cli.status()["time_split"].values())


BREAKABLE_UPDATE = """
from moody import Moody, asked
from rlaunch.algos.r2d2 import R2D2

real_loss = R2D2.loss

def breakable_loss(agent, rollout):
    if asked("update"):
        raise RuntimeError("the update broke")
    return real_loss(agent, rollout)

R2D2.loss = breakable_loss
"""


def test_pdb_opens_in_an_actor_and_in_the_learners_second_thread_and_the_run_is_judged(cli, pane):
    shutil.copy(TESTS / "moody.py", cli.folder)
    cli.write("breakable.py", BREAKABLE_UPDATE)
    cli.up("cartpole-r2d2", *LEAN, "-w", 1, "-e", "breakable:Moody", "--set", "target_return=null", "--pdb")
    for fault, name, function in (("raise", "actor-0", "step()"), ("update", "learner", "breakable_loss()")):
        cli.write(f"{fault}-once", "")
        debugged = cli.until(lambda status, name=name: status["by_name"][name]["state"] == "debugging")
        terminal = pane(cli, *RLAUNCH, "attach", "run", name, size=(240, 24))
        terminal.shows(function, "(Pdb)")
        terminal.type("q", "Enter")
        cli.until_restarted(name, debugged["by_name"][name]["pid"])
    cli.run("down")
    assert min(cli.json("eval", "--episodes", 2)["returns"]) >= 8
