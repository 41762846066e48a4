"""Scoring a checkpoint: for `rlaunch eval`, and during training on Procgen levels that training never sees."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import fmean
from typing import Any

import torch

from rlaunch.common.errors import UserError
from rlaunch.common.intervals import half_width
from rlaunch.config.stored import stored_profile
from rlaunch.envs.base import Episode
from rlaunch.envs.families import find_family, normalised_score, protocol_of
from rlaunch.envs.make import derive_seeds
from rlaunch.machine.cores import usable_core_count
from rlaunch.play import goals
from rlaunch.play.policy import PlayOptions, Trained, prepare_player
from rlaunch.runs.records import HeldOut
from rlaunch.train.player import Player

MAX_BATCH = 10
DEFAULT_INTERVAL = 1000


@torch.inference_mode()
def play_episodes(player: Player, count: int) -> list[Episode]:
    """Each environment plays a fixed number of episodes. Taking the first `count` to end would favour short ones."""
    batch = len(player.env.envs)
    left = [len(range(slot, count, batch)) for slot in range(batch)]
    episodes = []
    while any(left):
        for episode in player.step(player.choose()).episodes:
            if left[episode.slot]:
                left[episode.slot] -= 1
                episodes.append(episode)
    return sorted(episodes, key=lambda episode: episode.slot)


def score(
    trained: Trained,
    count: int,
    seed: int,
    levels: tuple[int, int] | None = None,
    goal_filter: goals.GoalFilter | None = None,
) -> dict[str, Any]:
    player = trained.player(derive_seeds(min(count, MAX_BATCH), seed), levels=levels)
    with closing(player.env):
        if goal_filter:
            goals.filter_goals(player.agent, goal_filter)
        episodes = play_episodes(player, count)
    returns = [float(episode.score) for episode in episodes]
    mean, half = fmean(returns), half_width(returns)
    return {
        "episodes": len(returns),
        "mean_return": mean,
        "confidence_interval": None if half is None else [mean - half, mean + half],
        "normalised": normalised_score(trained.env_settings, mean),
        "returns": returns,
        "lengths": [episode.length for episode in episodes],
        "metrics": {name: fmean(episode.facts[name] for episode in episodes) for name in episodes[0].facts},
    }


def _score_intervals(trained: Trained, options: PlayOptions, count: int) -> dict[str, Any]:
    """The training levels and each interval, in a thread each: the emulator and torch let go of the GIL."""
    env = trained.env_settings
    if not find_family(env)[0].has_levels:
        raise UserError(f"--start-levels is for Procgen, and this is {env.id}. Leave it out.")
    size = options.num_levels or env.procgen.num_levels or DEFAULT_INTERVAL
    intervals = [(start, size) for start in options.start_levels]
    with ThreadPoolExecutor(usable_core_count()) as pool:
        train, *tests = pool.map(lambda levels: score(trained, count, options.seed, levels), [None, *intervals])
    for test, levels in zip(tests, intervals, strict=True):
        test |= {"start_level": levels[0], "num_levels": size, "trained_on": env.procgen.overlaps(*levels)}
        test["gap"] = train["mean_return"] - test["mean_return"]
    return train | {"intervals": tests}


def _score_other_goals(trained: Trained, options: PlayOptions, count: int) -> dict[str, Any]:
    """The same seed is played twice: the other goals are made from those that the manager set the first time."""
    recorder = goals.Recorder()
    own = score(trained, count, options.seed, goal_filter=recorder)
    recorded, horizon = torch.cat(recorder.steps), trained.profile.agent.feudal.horizon
    other = goals.constant(recorded) if options.goals == "constant" else goals.Shuffled(recorded, horizon, options.seed)
    return score(trained, count, options.seed, goal_filter=other) | {"goals": options.goals, "own_goals": own}


def evaluate(path: str, given: dict[str, Any]) -> dict[str, Any]:
    run, options = prepare_player(path, given)
    assert options.episodes
    trained = Trained(run, options)
    if options.start_levels:
        result = _score_intervals(trained, options, options.episodes)
    elif options.goals:
        result = _score_other_goals(trained, options, options.episodes)
    else:
        result = score(trained, options.episodes, options.seed)
    return result | {
        "env_id": trained.env_settings.id,
        "protocol": protocol_of(trained.env_settings),
        "checkpoint": str(trained.path),
        "step": trained.saved.tally.step,
        "seed": options.seed,
        "greedy": options.greedy,
        "notes": trained.notes,
    }


def main(path: str) -> None:
    """The `holdout` process of a run, which scores each new checkpoint."""
    (run, options), scored = prepare_player(path, {}), 0
    holdout = stored_profile(run).holdout
    while True:
        time.sleep(0.5)
        if max(run.saved_steps(), default=0) in (0, scored):
            continue
        try:
            trained = Trained(run, options)
        except UserError as error:  # it was replaced by a newer one as we read it
            print(error)
            continue
        scored = trained.saved.tally.step
        result = score(trained, holdout.episodes, scored, (holdout.start_level, holdout.num_levels))
        run.held_out.write(HeldOut(scored, result["mean_return"]))
        print(f"step {scored:,}  held-out return {result['mean_return']:.2f}")
