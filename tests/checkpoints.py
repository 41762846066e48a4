"""Run folders with one checkpoint of an untrained agent, made without launching anything."""

import shutil
from unittest.mock import patch

import msgspec
import torch
from harness import TESTS

from rlaunch.algos.make import make_agent
from rlaunch.config.load import load_profile, locate, parse_assignment
from rlaunch.config.stored import public_settings
from rlaunch.envs.make import make_env
from rlaunch.runs.rundir import RunDir
from rlaunch.train import checkpoint
from rlaunch.train.leader import calibrate


def run_from_elsewhere(folder, profile, *assignments):
    """The weights are shaken, so that actions depend on observations and on memory."""
    settings = load_profile(locate(str(profile)), [parse_assignment(text) for text in assignments], tell=str)
    run = RunDir(folder)
    run.checkpoints.mkdir(parents=True)
    shutil.copy(TESTS / "stored/format-1/run.json", folder)
    run.profile.write(public_settings(settings))
    torch.manual_seed(0)
    env = make_env(settings.training_env, [0])
    agent = make_agent(env.spaces, settings.agent)
    with patch("rlaunch.train.leader.CALIBRATION_STEPS", 50):
        calibrate(agent, env, 0)
    env.close()
    with torch.no_grad():
        for weight in agent.parameters():
            weight += torch.randn_like(weight) / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0
    saved = checkpoint.Checkpoint(
        profile=msgspec.to_builtins(public_settings(settings)), spaces=env.spaces, tally=checkpoint.Tally(step=1),
        weights=agent.state_dict(), optimizer={},
    )  # fmt: skip
    checkpoint.save(saved, run.checkpoint(1))
    return run


def rewrite(path, **sections):
    saved = torch.load(path, weights_only=True)
    for name, changes in sections.items():
        saved["profile"][name] |= changes
    torch.save(saved, path)
