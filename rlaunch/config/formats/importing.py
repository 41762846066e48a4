"""`rlaunch import`: tells the formats apart, and writes the profile that a file becomes."""

import re
from pathlib import Path

import yaml

from rlaunch.config import document
from rlaunch.config.formats import procfile, starter_kit, tmuxp
from rlaunch.config.formats.draft import Draft
from rlaunch.config.load import bind_profile, load_profile
from rlaunch.config.writing import editable_yaml


class _Dumper(yaml.SafeDumper):
    """Writes a script as a block, line by line."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "|" if "\n" in text else '"' if document.NO_BREAK_SPACE in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def convert(path: Path) -> tuple[str, list[str]]:
    """The profile's YAML, and each way in which it differs from the file."""
    content, draft = document.read_limited(path), Draft(path)
    if path.suffix.lower() in (".yaml", ".yml", ".json") or re.search(rb"(?m)^windows:\s*(#.*)?$", content):
        root = document.parse(content, str(path))
        if isinstance(root, yaml.MappingNode) and starter_kit.is_experiment(root):
            return editable_yaml(load_profile(path, tell=draft.tell)), draft.differences
        tmuxp.read(root, draft)
    else:
        procfile.read(draft)
    text = yaml.dump(
        draft.profile(), Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100
    )
    converted = document.parse(text.encode(), f"{path}, once converted")
    assert converted
    bind_profile([converted], [])
    return text, list(dict.fromkeys(draft.differences))
