"""The Python names that the manual shows can be imported."""

import re

from harness import REPOSITORY

from rlaunch import api
from rlaunch.common.references import import_object

MANUAL = "\n".join(page.read_text() for page in [REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")])
RELEASED = [
    "A3C", "ActionSpace", "Agent", "AgentSettings", "Encoder", "EnvSettings", "Family", "FeUdal", "Game", "Memory",
    "OptimizerSettings", "PPO", "R2D2", "ReplayBuffer", "Rollout", "Spaces", "SquashedGaussian", "StandaloneAgent",
    "State", "SynchronousAgent", "VTrace", "advantages", "critic_loss", "load_policy", "open_run",
    "policy_loss_and_entropy", "Agent.initial_state", "Agent.act", "Agent.epsilon", "Agent.loss", "Agent.after_update",
    "Agent.relative_rate", "SynchronousAgent.epochs", "SynchronousAgent.minibatches", "SynchronousAgent.prepare",
    "SynchronousAgent.sample_loss", "StandaloneAgent.begin_training", "StandaloneAgent.update", "ReplayBuffer.add",
    "ReplayBuffer.sample", "Memory.initial_state", "Rollout.terminated", "Rollout.final_observations",
    "Rollout.next_observations", "Rollout.bootstrapped", "Spaces.is_image", "Game.reset", "Game.step", "Game.facts",
    "Game.render", "Game.close",
]  # fmt: skip


def exists(dotted):
    owner, _, member = dotted.partition(".")
    return hasattr(api, owner) and (not member or hasattr(getattr(api, owner), member))


def test_the_api_has_every_name_that_a_manual_has_shown():
    imported = re.findall(r"from rlaunch\.api import ([\w, ]+)", MANUAL)
    shown = {name.strip() for names in imported for name in names.split(",")}
    assert shown and [name for name in {*RELEASED, *shown, *api.__all__} if not exists(name)] == []


def test_the_classes_that_the_manual_names_for_profiles_exist():
    references = {"rlaunch.envs.minigrid:MapPixels", *re.findall(r"\brlaunch\.envs[\w.]*:[A-Za-z]\w+", MANUAL)}
    assert all(callable(import_object(reference)) for reference in references)
