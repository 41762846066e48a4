"""The bonus for what few episodes have seen, and the map of Montezuma's Revenge."""

from contextlib import closing

import numpy as np
import pytest
import torch
from in_process import new_run, profile_with

from rlaunch.algos.make import make_agent
from rlaunch.algos.settings import AgentSettings, CuriositySettings
from rlaunch.envs.base import Spaces
from rlaunch.envs.make import make_env
from rlaunch.envs.settings import EnvSettings
from rlaunch.play.watch import with_map
from rlaunch.train import environments
from rlaunch.train.novelty import Novelty


def picture(column, room=0):
    """A bright dot. Rooms differ in their lower half alone."""
    frame = np.zeros((20, 20, 1), np.uint8)
    frame[10:], frame[3, column] = 64 * room, 255
    return frame[None]


def play(novelty, *steps):
    """An episode of (column, room, reward), which begins in column 0."""
    novelty.bonuses(picture(0), np.zeros(1), np.ones(1, bool))
    return [novelty.bonuses(picture(*place), np.array([paid]), np.zeros(1, bool))[0] for *place, paid in steps]


def test_a_place_pays_once_an_episode_and_less_with_each_episode_that_has_seen_it():
    novelty, there_and_back = Novelty(1, (20, 20, 1), picture(0)), [(1, 0, 0), (0, 0, 0), (1, 0, 0), (1, 0, 0)]
    for episodes in (1, 2, 3):
        assert play(novelty, *there_and_back) == pytest.approx([episodes**-0.5, 0, 0, 0])
    assert play(novelty, (1, 0, 0), (2, 0, 0)) == pytest.approx([0.5, 1])


def test_places_are_new_again_in_another_room_and_after_a_reward_but_not_after_a_penalty():
    novelty = Novelty(1, (20, 20, 1), picture(0))
    assert play(novelty, (1, 0, 0), (2, 0, 0), (2, 1, 0), (1, 1, 0), (1, 0, 0)) == [1, 1, 1, 1, 0]
    assert play(novelty, (1, 0, -1), (2, 0, 5), (1, 0, 0)) == pytest.approx([0.5**0.5, 1, 1])


@pytest.mark.parametrize("scale", [0.01, 1, 1000])
def test_numbers_are_told_apart_coarsely_whatever_their_size_and_environments_share_the_counts(scale):
    def step(*values):
        return novelty.bonuses(scale * np.float32(values)[:, None], np.zeros(2), np.zeros(2, bool)).tolist()

    novelty = Novelty(1, (1,), np.zeros((2, 1), np.float32))
    assert step(1.01, 2.02) == [1, 1] and step(1.011, 1.01) == pytest.approx([0, 0.5**0.5])
    assert np.isfinite(step(np.nan, np.inf)).all()


def test_the_bonus_reaches_the_agent_but_not_the_score_and_its_counts_outlive_the_process(tmp_path, monkeypatch):
    def first_episode():
        envs, rewards = environments.WorkerEnvs(run, profile, "worker-0", 0), []
        while not (step := envs.step([3 * (len(rewards) % 2)])).episodes:
            rewards.append(step.rewards[0])
            envs.observe(0)
        return sum(rewards), step.episodes[0]

    monkeypatch.setattr(environments, "FIRST_SAVE_SECONDS", 0)
    monkeypatch.setattr(environments, "SAVE_SECONDS", 0)
    run = new_run(tmp_path)
    profile = profile_with("rooms-feudal", "env.batch=1", "env.max_steps=20", "agent.curiosity.count_weight=2")
    paid, episode = first_episode()
    assert episode.score == 0 and paid == pytest.approx(2 * episode.facts["novelty"]) and paid > 4
    assert first_episode()[0] == pytest.approx(paid / 2**0.5)
    run.novelty("worker-0").write_bytes(b"")
    assert first_episode()[0] == pytest.approx(paid)


@pytest.mark.parametrize("weight", [0, 1])
def test_r2d2_reads_no_reward_that_holds_a_bonus_since_evaluation_has_none(weight):
    agent = make_agent(Spaces((4,), 2), AgentSettings("r2d2", curiosity=CuriositySettings(count_weight=weight)))
    state = agent.remember(agent.initial_state(2), np.zeros(2, int), np.float32([0, 0.7]))
    values, _ = agent.act(torch.ones(2, 4), torch.zeros(2, dtype=torch.bool), state)
    assert torch.allclose(*values) == bool(weight)


def test_montezumas_map_follows_the_player_down_the_first_ladder():
    with closing(make_env(EnvSettings("ALE/MontezumaRevenge-v5"), [0])) as env:
        game = env.envs[0]
        (start,) = np.argwhere(game.visits() > 0)
        for _ in range(9):
            env.step([5])
        rows, columns = np.nonzero(game.visits() > 0)
        assert start[0] == min(rows) < max(rows) < 8 and set(columns) == {start[1]} and 36 <= start[1] < 44
        assert game.facts() == {"rooms": 1, "cells": len(rows), "map_share": len(rows) / (24 * 64)}
        below = with_map(game.render(), game.visits())[210:]
        assert (below[..., 0] == 255).any() and (below == 110).any()
