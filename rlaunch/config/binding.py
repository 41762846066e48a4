"""Binds YAML nodes to the schema.

The schema, not YAML, decides what a scalar means: `1e-4`, `"8"` and `no` are read by their key's type.
msgspec checks each value where it stands, so that a refusal can name its file and line.
"""

import re
from decimal import Decimal
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin

import msgspec
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from rlaunch.common.errors import UserError, suggest
from rlaunch.common.fields import Duration, seconds_in
from rlaunch.config import document

Key = tuple[str, ...]

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}  # fmt: skip  # noqa: E501
_NUMBER = re.compile(r"([+-]?(?:\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})(?:e[+-]?\d{1,2})?)([kmb]?)")
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


def fold(key: str) -> str:
    return re.sub(r"[-\s]+", "_", key.strip().casefold())


def _options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _bare(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _is_nested(node: Node) -> bool:
    """YAML reads an unquoted {placeholder} as a mapping too."""
    return isinstance(node, MappingNode) and not (node.flow_style and [v.value for _, v in node.value] == [""])


def _read_scalar(text: str, kind: Any) -> Any:
    """`text` as the Python value that `kind` expects. Raises ValueError with what was expected."""
    bare, word = _bare(kind), text.strip().casefold()
    if get_origin(bare) is Literal:
        choices = {fold(choice): choice for choice in get_args(bare)}
        if fold(text) not in choices:
            raise ValueError(f"'{text}' is not a choice. {suggest(text, choices.values())}")
        return choices[fold(text)]
    if bare is bool:
        if word not in _BOOLEANS:
            raise ValueError(f"expected true or false, got '{text}'.")
        return _BOOLEANS[word]
    value: Any = text
    if kind == Duration and (seconds := seconds_in(word)) is not None:
        value = seconds
    elif bare in (int, float):
        if not (match := _NUMBER.fullmatch(word)):
            if kind == Duration:
                raise ValueError(f"expected seconds, or a time such as 90m, 8h, 2d or 1:30:00. Got '{text}'.")
            hint = " Write a point for decimals, and no commas." if "," in text else ""
            raise ValueError(f"expected a number, got '{text}'.{hint}")
        number = Decimal(match[1].replace("_", "")) * _MULTIPLIERS[match[2]]
        if bare is int and number != number.to_integral_value():
            raise ValueError(f"expected a whole number, got '{text}'.")
        if bare is int and re.fullmatch(r"\d{1,3}\.000", word):
            raise ValueError(f"'{text}' could be {int(number)} or {int(number * 1000)}. Leave out the point.")
        value = bare(number)
    elif "\0" in text:
        raise ValueError("holds a NUL character. Remove it.")
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{str(error).replace('Expected', 'expected')}, got '{text}'.") from None


class Binder:
    """Builds a value from layers of nodes. Later layers win, and mappings merge key by key."""

    def __init__(self) -> None:
        self._nodes: dict[Key, Node] = {}

    def refuse(self, key: Key, problem: str) -> NoReturn:
        known = next(key[:length] for length in range(len(key), -1, -1) if key[:length] in self._nodes)
        label = f" {'.'.join(key)}:" if key else ""
        raise UserError(f"{document.where(self._nodes[known])}:{label} {problem}")

    def bind(self, kind: Any, nodes: list[Node], key: Key = ()) -> Any:
        node = nodes[-1]
        self._nodes.setdefault(key, node if key else nodes[0])
        options = _options(kind)
        if kind is Any:
            return document.untyped(node)
        if isinstance(node, ScalarNode) and not node.style and document.NO_BREAK_SPACE in node.value:
            self.refuse(key, f"{document.NO_BREAK_ADVICE} If you mean it, quote the text.")
        if document.is_null(node) and NoneType in options:
            return None
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            self.refuse(key, f"YAML tags such as {node.tag} have no meaning here. If it is text, quote it.")
        container = next((o for o in options if _is_section(o) or get_origin(o) is dict), None)
        if container is not None:
            return self._mapping(container, nodes, key)
        sequence = next((o for o in options if get_origin(o) is tuple), None)
        scalars = [o for o in options if o is not NoneType and o is not sequence]
        if sequence is not None and (isinstance(node, SequenceNode) or not scalars):
            return self._sequence(sequence, node, key)
        return self._scalar(scalars, node, key)

    def _scalar(self, kinds: list[Any], node: Node, key: Key) -> Any:
        text = node.value
        if isinstance(node, MappingNode) and node.flow_style and len(node.value) == 1:
            inside, value = node.value[0]
            if value.value == "":
                text = f"{{{inside.value}}}"  # YAML reads an unquoted {placeholder} as a mapping
        if not isinstance(text, str):
            self.refuse(key, "expected a single value. If it is text that holds ': ' or brackets, quote it.")
        problems = []
        for kind in kinds:
            try:
                return _read_scalar(text, kind)
            except ValueError as error:
                problems.append(str(error))
        self.refuse(key, problems[-1] if text.startswith("{") else problems[0])

    def _sequence(self, kind: Any, node: Node, key: Key) -> tuple[Any, ...]:
        items = node.value if isinstance(node, SequenceNode) else [node]
        kinds = get_args(kind)
        if kinds[-1] is Ellipsis:
            kinds = kinds[:1] * len(items)
        if len(items) != len(kinds):
            self.refuse(key, f"expected a list of {len(kinds)} values, such as [1, 2].")
        return tuple(self.bind(kinds[i], [item], (*key, str(i))) for i, item in enumerate(items))

    def _children(self, nodes: list[Node], key: Key, fold_keys: bool) -> dict[str, list[Node]]:
        children: dict[str, list[Node]] = {}
        for node in nodes:
            if document.is_null(node):
                children.clear()
                continue
            if not isinstance(node, MappingNode):
                self._nodes[key] = node
                self.refuse(key, "expected a mapping: indented lines of `key: value`.")
            for layer in document.layers(node):
                seen: dict[str, Node] = {}
                for key_node, value in layer:
                    if not isinstance(key_node, ScalarNode):
                        self.refuse(key, "a key must be plain text.")
                    name = fold(key_node.value) if fold_keys else key_node.value
                    self._nodes[(*key, name)] = key_node
                    if not key_node.style and document.NO_BREAK_SPACE in key_node.value:
                        self.refuse((*key, name), document.NO_BREAK_ADVICE)
                    if document.is_null(value) and value.value == "":
                        self.refuse((*key, name), 'has no value. Give one, or write null for none or "" for empty.')
                    if name in seen and document.untyped(seen[name]) != document.untyped(value):
                        first = document.where(seen[name])
                        self.refuse((*key, name), f"already has another value, at {first}. Keep one.")
                    seen[name] = value
                    if key[:1] == ("vars",) and _is_nested(value):  # `agent: {lr: 1}` is {vars.agent.lr}
                        for inner, layers in self._children([value], (*key, name), fold_keys=False).items():
                            children.setdefault(f"{name}.{inner}", []).extend(layers)
                    else:
                        children.setdefault(name, []).append(value)
        return children

    def _mapping(self, kind: Any, nodes: list[Node], key: Key) -> Any:
        children = self._children(nodes, key, fold_keys=_is_section(kind))
        if not _is_section(kind):
            entry = get_args(kind)[1]
            keeps_null = entry is Any or NoneType in _options(entry)
            return {
                name: self.bind(entry, layers, (*key, name))
                for name, layers in children.items()
                if keeps_null or not document.is_null(layers[-1])
            }
        fields = {field.name: field for field in msgspec.structs.fields(kind)}
        values = {}
        for name, layers in children.items():
            if name not in fields:
                self.refuse((*key, name), f"unknown key. {suggest(name, fields)}")
            if not document.is_null(layers[-1]) or NoneType in _options(fields[name].type):
                values[name] = self.bind(fields[name].type, layers, (*key, name))
        for name, field in fields.items():
            if field.required and name not in values:
                self.refuse(key, f"the key '{name}' is missing. Add it.")
        try:
            return kind(**values)
        except ValueError as error:
            blamed, _, problem = str(error).partition(" ")
            self.refuse((*key, blamed), problem)
