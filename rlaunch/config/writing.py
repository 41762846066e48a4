"""Profiles as YAML for people to edit."""

import json
from typing import Any

import msgspec
import yaml

from rlaunch.config import agent_keys
from rlaunch.config.schema import BUILT_IN_KEYS, SCRIPT_KEYS, Profile


def to_yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100)


def editable_yaml(profile: Profile) -> str:
    """Every key that applies, with its value, so that the file depends on no other."""
    settings = json.loads(msgspec.json.encode(profile))
    for key in ("extend", *((*SCRIPT_KEYS, "processes") if profile.built_in else BUILT_IN_KEYS)):
        del settings[key]
    return to_yaml(agent_keys.without_ignored(settings, profile))
