"""YAML as nodes that remember their file and line, within limits of size and nesting."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from rlaunch.common.errors import UserError

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000

_Loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
NO_BREAK_SPACE, NO_BREAK_ADVICE = "\N{NO-BREAK SPACE}", "A no-break space was pasted here: type a plain space."
_PASTED = {
    b"\t": "There is a tab here: indent with spaces.",
    b"```": "Remove the ``` lines that were pasted with it.",
    NO_BREAK_SPACE.encode(): NO_BREAK_ADVICE,
}
_TAG = "tag:yaml.org,2002:"


def where(node: Node) -> str:
    """A file and line, or the flag that a node came from."""
    mark = node.start_mark
    return mark.name if mark.name.startswith("--") else f"{mark.name}:{mark.line + 1}"


def is_null(node: Node) -> bool:
    return node.tag == f"{_TAG}null"


def _stream(content: bytes, origin: str) -> io.BytesIO:
    stream = io.BytesIO(content)
    stream.name = origin
    return stream


def _check_limits(content: bytes, origin: str) -> None:
    """Count what the document would expand to, without expanding it."""
    open_collections: list[tuple[str | None, int, int, int]] = []
    anchors: dict[str | None, tuple[int, int, int]] = {}
    values = characters = deepest = 0
    for event in yaml.parse(_stream(content, origin), _Loader):
        place = f"{origin}:{event.start_mark.line + 1 if event.start_mark else 1}"
        depth = len(open_collections)
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values, characters, deepest))
            anchors.pop(event.anchor, None)
            values, deepest = values + 1, depth + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before, deepest_before = open_collections.pop()
            anchors[anchor] = (values - values_before, characters - characters_before, deepest - depth + 1)
            deepest = max(deepest, deepest_before)
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = (1, len(event.value), 0)
            values, characters = values + 1, characters + len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise UserError(
                    f"{place}: *{event.anchor} refers to nothing defined above it. If it is text, quote it."
                )
            more_values, more_characters, height = anchors[event.anchor]
            values, characters = values + more_values, characters + more_characters
            deepest = max(deepest, depth + height)
        if deepest > MAX_DEPTH:
            raise UserError(f"{place}: nested more than {MAX_DEPTH} levels deep. Flatten it.")
        if values > MAX_VALUES or characters > 4 * MAX_BYTES:
            raise UserError(f"{place}: with aliases expanded, this passes {MAX_VALUES:,} values or 4 MiB. Shorten it.")


def parse(content: bytes, origin: str) -> Node | None:
    try:
        _check_limits(content, origin)
        documents = [n for n in yaml.compose_all(_stream(content, origin), _Loader) if n and not is_null(n)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        hint = "Check the indentation, and quote text that holds ': ' or starts with one of {[*&!%@`."
        nearby = b"\n".join(content.splitlines()[max(line - 1, 0) : line + 1])
        hint = next((advice for sign, advice in _PASTED.items() if sign in nearby), hint)
        raise UserError(f"{origin}:{line + 1}: not valid YAML: {error.problem}. {hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{origin}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if len(documents) > 1:
        raise UserError(f"{where(documents[1])}: a second YAML document begins. Keep one in each file.")
    return documents[0] if documents else None


def read_limited(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is larger than 1 MiB, the limit for a profile. Is it the right file?")
    return content


def read_mapping(path: Path) -> MappingNode:
    node = parse(read_limited(path), str(path))
    if not isinstance(node, MappingNode):
        raise UserError(f"{path}:1: expected lines of `key: value`. `rlaunch profiles pong-a3c` prints an example.")
    return node


def layers(node: MappingNode) -> Iterator[list[tuple[Node, Node]]]:
    """The entries that `<<` merges in, weakest first, and then the mapping's own."""
    for key, value in node.value:
        if key.tag == f"{_TAG}merge":
            for merged in reversed(value.value) if isinstance(value, SequenceNode) else [value]:
                if not isinstance(merged, MappingNode):
                    raise UserError(f"{where(key)}: `<<` merges mappings only.")
                yield from layers(merged)
    yield [(key, value) for key, value in node.value if key.tag != f"{_TAG}merge"]


def untyped(node: Node) -> Any:
    """The value of a node that no schema describes. `1e-4` is a number, and `no` stays a word."""
    if isinstance(node, SequenceNode):
        return [untyped(item) for item in node.value]
    if isinstance(node, MappingNode):
        return {str(key.value): untyped(value) for layer in layers(node) for key, value in layer}
    assert isinstance(node, ScalarNode)
    text = node.value
    if node.style:
        return text
    if is_null(node):
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if any(character.isdigit() for character in text):
        for number in (int, float):
            try:
                return number(text)
            except ValueError:
                continue
    return text


def text_node(text: str, origin: str) -> ScalarNode:
    mark = yaml.Mark(origin, 0, 0, 0, None, 0)
    return ScalarNode(f"{_TAG}str", text, mark, mark, style='"')


def nest(keys: list[str], value: Node, origin: str) -> Node:
    """`value` under the path `keys`."""
    for key in reversed(keys):
        key_node = text_node(key, origin)
        value = MappingNode(f"{_TAG}map", [(key_node, value)], key_node.start_mark, key_node.end_mark)
    return value


def from_value(value: Any, origin: str) -> Node:
    """Plain Python values as nodes."""
    mark = text_node("", origin).start_mark
    if isinstance(value, dict):
        entries = [(text_node(key, origin), from_value(item, origin)) for key, item in value.items()]
        return MappingNode(f"{_TAG}map", entries, mark, mark)
    if isinstance(value, list | tuple):
        return SequenceNode(f"{_TAG}seq", [from_value(item, origin) for item in value], mark, mark)
    if isinstance(value, str):
        return text_node(value, origin)
    return ScalarNode(f"{_TAG}{'null' if value is None else 'str'}", str(value), mark, mark)
