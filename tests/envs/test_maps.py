"""The tasks that are one whole map, on which `watch` shows FeUdal's goals."""

import gymnasium
import numpy as np
import pytest
from minigrid.wrappers import RGBImgObsWrapper

from rlaunch.common.errors import UserError
from rlaunch.envs.make import make_env
from rlaunch.envs.minigrid import MapPixels
from rlaunch.envs.settings import EnvSettings
from rlaunch.envs.tasks import FourRooms

MAP_PIXELS = "rlaunch.envs.minigrid:MapPixels"


@pytest.mark.parametrize("task", ["DoorKey-5x5", "Dynamic-Obstacles-6x6", "KeyCorridorS3R1"])
def test_map_pixels_are_minigrids_own_picture_while_things_move_and_doors_open(task):
    ours = MapPixels(gymnasium.make(f"MiniGrid-{task}-v0", disable_env_checker=True), tile_size=4)
    theirs = RGBImgObsWrapper(gymnasium.make(f"MiniGrid-{task}-v0", highlight=False), tile_size=4)
    random, is_over = np.random.default_rng(0), True
    for step, action in enumerate(random.integers(ours.action_space.n, size=1500)):
        if is_over:
            assert np.array_equal(ours.reset(seed=step)[0], theirs.reset(seed=step)[0]["image"])
        (picture, *outcome), (expected, *expected_outcome) = ours.step(action), theirs.step(action)
        assert np.array_equal(picture, expected["image"]) and outcome == expected_outcome
        is_over = outcome[1] or outcome[2]


def test_map_pixels_refuse_another_task():
    with pytest.raises(UserError, match="is for MiniGrid"):
        make_env(EnvSettings("CartPole-v1", wrappers=(MAP_PIXELS,)), [0])


@pytest.mark.parametrize(
    ("settings", "cells"),
    [
        (EnvSettings("rlaunch/FourRooms-v0"), 31),
        (EnvSettings("minigrid:MiniGrid-Empty-6x6-v0", frames=1, wrappers=(MAP_PIXELS,)), 6),
    ],
)
def test_the_frame_from_the_agents_own_cell_is_what_it_sees(settings, cells):
    env = make_env(settings, [0])
    rows = env.envs[0].frames_by_cell()
    assert len(rows) == len(rows[0]) == cells and all(frame is None for frame in rows[0])
    assert np.array_equal(rows[1][1], env.observations[0]) and not np.array_equal(rows[1][2], rows[1][1])


def test_a_wrapper_that_changes_the_observations_hides_the_map():
    settings = EnvSettings("rlaunch/FourRooms-v0", wrappers=("gymnasium.wrappers:NormalizeObservation",))
    assert make_env(settings, [0]).envs[0].frames_by_cell() is None


def test_the_only_way_through_the_four_rooms_leads_right_down_and_left():
    def reward_of(*stretches):
        env, total = FourRooms(), 0
        env.reset()
        for move, count in stretches:
            for _ in range(count):
                _, reward, arrived, _, _ = env.step(list(FourRooms.MOVES).index(move))
                total += reward
                if arrived:
                    return total
        return total

    down, right, left = (1, 0), (0, 1), (0, -1)
    assert reward_of((down, 6), (right, 22), (down, 18), (left, 22)) == 1
    assert all(reward_of((right, column), (down, 30), (left, 30)) == 0 for column in range(30))
