"""`rlaunch eval`: plays a checkpoint, and writes the scores as JSON."""

from pathlib import Path
from statistics import fmean

import msgspec
import torch

from rlaunch.envs.base import Episode
from rlaunch.intervals import half_width
from rlaunch.runs.rundir import RunDir
from rlaunch.train.player import Player, derive_seeds
from rlaunch.train.trained import PlayOptions, Trained

MAX_BATCH = 10


@torch.inference_mode()
def play_quotas(player: Player, count: int) -> list[Episode]:
    """Each game owes a fixed number of episodes. Taking the first `count` to end would favour short ones."""
    batch = len(player.env.games)
    owed = [len(range(slot, count, batch)) for slot in range(batch)]
    episodes = []
    while any(owed):
        for episode in player.step(player.choose()).episodes:
            if owed[episode.slot]:
                owed[episode.slot] -= 1
                episodes.append(episode)
    return sorted(episodes, key=lambda episode: episode.slot)


def main(path: str, encoded_options: str) -> None:
    options = msgspec.json.decode(encoded_options, type=PlayOptions)
    assert options.episodes and options.output
    trained = Trained(RunDir(Path(path)), options)
    player = trained.player(derive_seeds(min(options.episodes, MAX_BATCH), options.seed))
    episodes = play_quotas(player, options.episodes)
    player.env.close()
    returns = [episode.score for episode in episodes]
    mean, half = fmean(returns), half_width(returns)
    result = {
        "episodes": len(returns),
        "mean_return": mean,
        "confidence_interval": None if half is None else [mean - half, mean + half],
        "returns": returns,
        "lengths": [episode.length for episode in episodes],
        "env_id": trained.env_settings.id,
        "checkpoint": str(trained.path),
        "step": trained.saved.tally.step,
        "seed": options.seed,
        "greedy": options.greedy,
    }
    Path(options.output).write_bytes(msgspec.json.encode(result))
