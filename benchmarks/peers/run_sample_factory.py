"""Sample Factory on Pong: `usual` as its Atari example, or `small` with the network of `pong-a3c`."""

import os
import sys
from typing import Any

import gymnasium
import torch
from pong import Reported, SmallPong
from sample_factory.algo.utils.context import global_model_factory
from sample_factory.envs.env_utils import register_env
from sample_factory.model.encoder import Encoder
from sample_factory.train import run_rl
from sf_examples.atari.atari_utils import make_atari_env
from sf_examples.atari.train_atari import parse_atari_args
from torch import nn

SMALL = [
    *("--use_rnn=True", "--rnn_type=lstm", "--rnn_size=128", "--rollout=32", "--recurrence=32", "--num_epochs=1"),
    *("--batch_size=512", "--num_batches_per_epoch=1", "--async_rl=True", "--env_frameskip=1"),
    *(f"--num_workers={os.cpu_count()}", "--num_envs_per_worker=16", "--worker_num_splits=2"),
]


class SmallEncoder(Encoder):
    def __init__(self, cfg: Any, _space: gymnasium.Space) -> None:
        super().__init__(cfg)
        self.layers = nn.Sequential(
            *(nn.Conv2d(2, 16, 4, 4), nn.ELU(), nn.Conv2d(16, 32, 3), nn.ELU()),
            *(nn.Conv2d(32, 32, 3, 2, 1), nn.ELU(), nn.Conv2d(32, 32, 3, 2, 1), nn.ELU(), nn.Flatten()),
            *(nn.Linear(128, 128), nn.LayerNorm(128), nn.ELU()),
        )

    def forward(self, observations: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.layers(observations["obs"])

    def get_out_size(self) -> int:
        return 128


def usual_pong(_name: str, *arguments: Any, **options: Any) -> gymnasium.Env:
    return Reported(make_atari_env("atari_pong", *arguments, **options))


def small_pong(*_: Any, **__: Any) -> gymnasium.Env:
    return Reported(SmallPong())


if __name__ == "__main__":
    is_small = sys.argv[1] == "small"
    register_env("pong", small_pong if is_small else usual_pong)
    if is_small:
        global_model_factory().register_encoder_factory(SmallEncoder)
    sys.argv[1:] = ["--env=pong", "--device=cpu", "--seed=0", f"--train_dir={os.environ['PEER_FOLDER']}"]
    sys.argv += SMALL if is_small else []
    run_rl(parse_atari_args())
