"""`rlaunch import`: tells the formats apart, and writes the profile that a file becomes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from rlaunch.common.errors import UserError
from rlaunch.config import document
from rlaunch.config.formats import procfile, session, starter_kit, tmuxp
from rlaunch.config.formats.draft import Draft
from rlaunch.config.formats.script import bash
from rlaunch.config.formats.script import profile as script
from rlaunch.config.load import bind_profile, load_profile
from rlaunch.config.writing import editable_yaml


class _Dumper(yaml.SafeDumper):
    """Writes a script as a block, line by line, and a list or a short mapping of plain values on one line."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=not any("\n" in it for it in data))

    def represent_dict(self, data: Any) -> yaml.MappingNode:
        is_short = (
            len(str(data)) < 60 and "command" not in data and not any(isinstance(it, dict) for it in data.values())
        )
        return self.represent_mapping("tag:yaml.org,2002:map", data, flow_style=is_short)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "|" if "\n" in text else '"' if document.NO_BREAK_SPACE in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(dict, _Dumper.represent_dict)


def _written(profile: dict[str, Any], differences: list[str], origin: str) -> tuple[str, list[str]]:
    for name, process in profile["processes"].items():
        argv = process["command"]
        if argv[0] in ("bash", "sh") and argv[1:2] == ["-c"] and bash.first_error(bash.parse("".join(argv[2:3]))):
            differences.append(f"{argv[0]} cannot read the command of '{name}'. Check it.")
    text = yaml.dump(profile, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
    converted = document.parse(text.encode(), f"{origin}, once converted")
    assert converted
    bind_profile([converted], [])
    return text, list(dict.fromkeys(differences))


def _is_script(path: Path, content: bytes) -> bool:
    if path.suffix.lower() in (".sh", ".bash", ".zsh") or re.match(rb"(\xef\xbb\xbf)?#!.*sh\b", content):
        return True
    return not path.name.lower().startswith("procfile") and bool(re.search(rb"(?m)^\s*(tmux|nohup) ", content))


def convert(path: Path, arguments: Sequence[str] = ()) -> tuple[str, list[str]]:
    """The profile's YAML, and each way in which it differs from the file."""
    content, draft = document.read_limited(path), Draft(path)
    is_yaml = path.suffix.lower() in (".yaml", ".yml", ".json") or re.search(rb"(?m)^windows:\s*(#.*)?$", content)
    if path.suffix.lower() == ".py" or re.match(rb"#!.*python", content):
        raise UserError(
            f"{path} is a Python program. Let it start its tmux session, then: rlaunch import --session NAME"
        )
    if not is_yaml and _is_script(path, content):
        return _written(*script.read(path, list(arguments)), str(path))
    if arguments:
        raise UserError(f"{path} is not a shell script, so it takes no arguments. Leave out '{arguments[0]}'.")
    if is_yaml:
        root = document.parse(content, str(path))
        if isinstance(root, yaml.MappingNode) and starter_kit.is_experiment(root):
            return editable_yaml(load_profile(path, tell=draft.tell)), draft.differences
        if isinstance(root, yaml.MappingNode) and {"parameters", "method"} <= {str(key.value) for key, _ in root.value}:
            raise UserError(f"{path} is a Weights & Biases sweep, which needs no import: rlaunch sweep {path}")
        tmuxp.read(root, draft)
    else:
        procfile.read(draft)
    return _written(draft.profile(), draft.differences, str(path))


def convert_session(name: str, socket: Path | None) -> tuple[str, list[str]]:
    draft = session.read(name, socket)
    return _written(draft.profile(), draft.differences, f"the session {name}")
