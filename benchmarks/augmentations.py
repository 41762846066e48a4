"""Draws docs/images/augmentations.png: one frame of fruitbot under each augmentation."""

import sys
from typing import get_args

import numpy as np
import torch
from matplotlib.figure import Figure

from rlaunch.envs.augment import make_augmenter
from rlaunch.envs.make import make_env
from rlaunch.envs.settings import Augmentation, EnvSettings

env = make_env(EnvSettings("fruitbot", frames=1), [5])
for _ in range(10):
    frame = env.step([7]).observations
figure = Figure((10, 1.5), 110, layout="constrained")
panels = figure.subplots(1, 8, width_ratios=[1] * 7 + [2])
for axes, name in zip(panels, get_args(Augmentation), strict=True):
    augment = make_augmenter(name, 4, training=True)
    picture = (augment(frame) if augment else frame)[0]
    if name == "random":
        kernel = torch.nn.init.xavier_normal_(torch.empty(3, 3, 3, 3), generator=torch.manual_seed(0))
        mixed = (
            torch.conv2d(torch.from_numpy(picture).permute(2, 0, 1).float(), kernel, padding=1).permute(1, 2, 0).numpy()
        )
        picture = (mixed - mixed.min()) / np.ptp(mixed)
    axes.imshow(picture, interpolation="nearest")
    axes.set(title=name, xticks=[], yticks=[])
figure.savefig(sys.argv[1])
