"""Follows a script as bash would run it: lists, loops, functions and builtins. Programs go to a subclass."""

import copy
import functools
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from rlaunch.config.formats.script import tools
from rlaunch.config.formats.script.words import (
    LATER,
    NAME,
    REDIRECT,
    ScriptError,
    Variables,
    later,
    quote,
    tokens,
    unescaped,
)

_ASSIGNMENT = re.compile(rf"({NAME})(?:\[(.*?)\])?(\+?)=(.*)", re.S)
# These are read from their text, so it does not matter what the grammar makes of their insides.
SIMPLE = (
    "command",
    "declaration_command",
    "unset_command",
    "variable_assignment",
    "variable_assignments",
    "test_command",
)
_DECLARES = ("export", "local", "declare", "typeset", "readonly")
_WRAPPERS = ("nohup", "setsid", "time", "builtin", "command", "exec")


def source_of(node: Node) -> str:
    return os.fsdecode(node.text or b"")


def walk(node: Node) -> Iterator[Node]:
    """Down to the simple commands."""
    yield node
    for child in () if node.type in (*SIMPLE, "heredoc_body") else node.children:
        yield from walk(child)


@functools.lru_cache(256)
def parse(source: str) -> Node:
    """The grammar joins a line to the one before after a long pipeline or before a backslash. A `;` parts them."""
    parser, text = Parser(Language(tree_sitter_bash.language())), os.fsencode(source + "\n")
    while True:
        root = parser.parse(text).root_node
        joints = [
            before.end_byte
            for node in walk(root)
            if node.type in ("command", "declaration_command")
            for before, after in zip(node.children, node.children[1:], strict=False)
            if re.match(rb"([ \t]|\\\n)*[\n#]", text[before.end_byte : after.start_byte + 1])
        ]
        if not joints:
            return root
        for joint in reversed(joints):
            text = text[:joint] + b";" + text[joint:]


def first_error(root: Node) -> Node | None:
    for node in walk(root):
        try:
            if node.type in SIMPLE:
                list(tokens(source_of(node)))
        except ScriptError:
            return node
        if node.is_error or (node.is_missing and not node.is_named):
            return node
    return None


class Jump(Exception):
    """`break`, `continue`, `return` or `exit`, with its number."""

    def __init__(self, kind: str, number: int) -> None:
        self.kind, self.number = kind, number


class Command(NamedTuple):
    """A simple command, expanded."""

    argv: list[str]
    environ: dict[str, str]
    redirects: list[tuple[str, str]]


class Stage(NamedTuple):
    joiner: str  # what stands before it: && || | |& or nothing
    node: Node | None
    redirects: list[Node]


def _stages(node: Node, joiner: str = "") -> list[Stage]:
    """A list of pipelines, flat, because the grammar hangs a redirection on all that stands before it."""
    if node.type not in ("list", "pipeline", "redirected_statement", "heredoc_redirect"):
        return [Stage(joiner, node, [])]
    stages: list[Stage] = []
    for child in node.children:
        if child.type in ("&&", "||", "|", "|&"):
            joiner = child.type
        elif child.type.endswith("_redirect"):
            stages = stages or [Stage(joiner, None, [])]
            stages[-1].redirects.append(child)
            if child.type == "heredoc_redirect":  # it holds the rest of its first line
                rest = _stages(child)
                stages[-1].redirects.extend(rest.pop(0).redirects if rest and rest[0].node is None else ())
                stages += rest
        elif child.is_named and not child.type.startswith(("heredoc_", "comment", "file_descriptor")):
            stages += _stages(child, joiner)
    return stages


def statements(node: Node, after: str | None = None, before: tuple[str, ...] = ()) -> list[Node]:
    """Its children between these keywords, with the `&` that follows any."""
    kinds = [child.type for child in node.children]
    start = kinds.index(after) + 1 if after else 0
    end = next((index for index in range(start, len(kinds)) if kinds[index] in before), len(kinds))
    return [it for it in node.children[start:end] if it.type == "&" or (it.is_named and it.type != "comment")]


@dataclass
class Bash(Variables):
    exported: set[str] = field(default_factory=set)
    functions: dict[str, tuple[Node, str]] = field(default_factory=dict)  # with the file that each is in
    file: str = ""
    status: int = 0
    output: list[str] | None = None  # collects what is printed, inside $(...) and before a pipe
    input: list[str] | None = None  # the lines that are left to read
    is_condition: bool = False
    in_substitution: bool = False
    exports_all: bool = False
    stops_on_error: bool = False
    chain_start: float = math.inf  # after `&&`, the `count` when the list began
    hidden: list[dict[str, tuple[dict[str, str] | None, bool]]] = field(default_factory=list)  # by `local`
    option_offset: int = 1  # getopts's place within a word such as -abc

    def step(self, node: Node) -> None:
        """Called before each command."""
        raise NotImplementedError

    def start(self, pipeline: list[Command]) -> int:
        """Programs that would run. Returns the status that they are taken to end with."""
        raise NotImplementedError

    def intercept(self, command: Command) -> int | None:
        """The status, if the subclass has dealt with the command."""
        raise NotImplementedError

    def skip_fallback(self, node: Node) -> None:
        """This follows `||`, and a program that is taken to succeed."""
        raise NotImplementedError

    def count(self) -> int:
        """How many programs have been started."""
        raise NotImplementedError

    def defer(self, source: str) -> None:
        """Leave this text to a shell at launch."""
        raise NotImplementedError

    def follows(self, loop: Node) -> bool:
        """False if the subclass has dealt with this `while` or `until`."""
        raise NotImplementedError

    def in_background(self, node: Node) -> None:
        raise NotImplementedError

    def doubt(self, outcome: str) -> None:
        raise NotImplementedError

    def fork(self) -> Self:
        child = copy.copy(self)
        child.values, child.exported, child.functions = dict(self.values), set(self.exported), dict(self.functions)
        child.arguments, child.hidden = list(self.arguments), [{} for _ in self.hidden]
        return child

    def join(self, child: Self) -> None:
        """A subshell has ended."""
        self.status = child.status

    def assign(self, name: str, value: str, key: str = "0") -> None:
        super().assign(name, value, key)
        self.exported |= {name} if self.exports_all else set()

    def print(self, text: str) -> None:
        if self.output is not None:
            self.output.append(text)

    def with_definitions(self, source: str) -> str:
        """`source`, after the functions and the unexported variables that it needs to run on its own."""
        functions = [
            source_of(node)
            for name, (node, _) in self.functions.items()
            if re.search(rf"\b{re.escape(name)}\b", source)
        ]
        used = set(re.findall(NAME, " ".join([source, *functions])))
        is_read = re.compile(r"\$\{?[#!]?(\w+)|\(\((.*?)\)\)")
        used &= set(re.findall(NAME, str(is_read.findall(" ".join([source, *functions])))))
        lines = [
            f"{name}={quote(array['0'])}"
            if list(array) == ["0"]
            else f"{name}=({' '.join(map(quote, array.values()))})"
            for name, array in self.values.items()
            if name in used and array
        ]
        if self.arguments[1:] and re.search(r"\$\{?[1-9@*#]", source):
            lines.append(" ".join(["set --", *map(quote, self.arguments[1:])]))
        return "; ".join([*lines, *functions, source.strip()])

    def output_of(self, source: str) -> str:
        child = self.fork()
        child.output, child.in_substitution = [], True
        try:
            with suppress(Jump):
                child.run_text(source if source.lstrip()[:1] != "<" else f"cat {source}")
        except tools.UnknownError:
            self.status = 0
            return later(f"$({self.with_definitions(source)})")
        self.status = child.status
        return "".join(child.output).rstrip("\n")

    def run_text(self, source: str) -> int:
        """Text that is on no line of its own, as `eval`'s."""
        if first_error(root := parse(source)):
            raise ScriptError(f"`{source.strip()[:80]}` cannot be read as shell commands. Correct it.")
        file, self.file = self.file, ""
        try:
            return self.block(statements(root))
        finally:
            self.file = file

    def run_file(self, source: str, file: str) -> int:
        before, self.file = self.file, file
        if error := first_error(root := parse(source)):
            self.step(error)
            raise ScriptError("this cannot be read as bash. Check it with `bash -n`, or write it more plainly.")
        try:
            return self.block(statements(root))
        finally:
            self.file = before

    def block(self, nodes: list[Node]) -> int:
        for node, following in zip(nodes, [*nodes[1:], None], strict=False):
            if following is not None and following.type == "&":
                self.in_background(node)
                self.status = 0
            elif node.type != "&":
                self.statement(node)
        return self.status

    def statement(self, node: Node) -> int:
        pipelines: list[list[Stage]] = []
        for stage in _stages(node):
            pipelines[-1].append(stage) if stage.joiner in ("|", "|&") else pipelines.append([stage])
        began = self.count()
        for stages in pipelines:
            if stages[0].joiner != ("||" if self.status == 0 else "&&"):
                self.chain_start = began if stages[0].joiner == "&&" else math.inf
                first, negates = stages[0], bool(stages[0].node and stages[0].node.type == "negated_command")
                if first.node and negates:
                    inner = _stages(first.node.named_children[0])
                    stages = [
                        *inner[:-1],
                        inner[-1]._replace(redirects=inner[-1].redirects + first.redirects),
                        *stages[1:],
                    ]
                status = self._pipeline(stages)
                self.status = int(not status) if negates else status
                if first.node and re.match(r"exec +[^\s\d<>&]", source_of(first.node)):
                    raise Jump("exit", status)
            elif stages[0].node and stages[0].joiner == "||" and self.count() > began:
                self.skip_fallback(stages[0].node)
        return self.status

    def _holds(self, nodes: list[Node]) -> bool:
        before, self.is_condition = self.is_condition, True
        try:
            return self.block(nodes) == 0
        finally:
            self.is_condition = before

    def _redirects(self, stage: Stage, words: list[str]) -> list[tuple[str, str]]:
        """Takes those among `words` out, and adds the words that follow a redirection."""
        redirects = []
        for node in stage.redirects:
            parts = {child.type: source_of(child) for child in node.children}
            if node.type == "heredoc_redirect":
                body = parts.get("heredoc_body", "")
                body = re.sub(r"(?m)^\t+", "", body) if "<<-" in parts else body
                body = body if re.search(r"['\"\\]", parts["heredoc_start"]) else self.text(body, in_quotes=True)
                redirects.append(("<<<", body.removesuffix("\n")))
            else:
                words += tokens(source_of(node))
        while (at := next((i for i, word in enumerate(words[:-1]) if REDIRECT.fullmatch(word)), None)) is not None:
            redirects.append((words.pop(at), self.text(words.pop(at))))
        return redirects

    def _expanded(self, stage: Stage) -> Command:
        """Assignments that stand alone, or after `export` and its like, take effect here."""
        words = list(tokens(source_of(stage.node))) if stage.node else []
        redirects = self._redirects(stage, words)
        count = next((index for index, word in enumerate(words) if not _ASSIGNMENT.fullmatch(word)), len(words))
        if count == len(words) or words[0] in _DECLARES:
            self.status = 0
            self._declare(words)
            return Command([], {}, redirects)
        argv = [text for word in words[count:] for text in self.fields(word, at_launch=not self.in_substitution)]
        scope = self.fork()
        scope._declare(words[:count])
        environ = {name: scope.get(name) or "" for name in (re.split(r"[\[+=]", word)[0] for word in words[:count])}
        while len(argv) > 1 and argv[0] in (*_WRAPPERS, "env") and not argv[1].startswith("-"):
            del argv[0]
            while argv and re.match(rf"{NAME}=", argv[0]):
                environ.update([argv.pop(0).split("=", 1)])  # type: ignore[list-item]
        return Command(argv, environ, redirects)

    def _declare(self, words: list[str]) -> None:
        verb = words[0] if words and words[0] in _DECLARES else ""
        flags = "".join(word for word in words if word.startswith("-"))
        for word in (word for word in words[bool(verb) :] if not word.startswith("-")):
            is_typed = _ASSIGNMENT.fullmatch(word)
            for text in [word] if is_typed else self.fields(word):
                if LATER.search(text.partition("=")[0]):
                    self.intercept(Command(["eval", later(f"export {quote(text).strip(chr(34))}")], {}, []))
                    continue
                match = _ASSIGNMENT.fullmatch(text)
                name, subscript, adds, value = match.groups() if match else (text, None, "", None)
                is_array = is_typed and value and value[0] == "(" and value[-1] == ")"
                if value and is_typed and not is_array:
                    value = self.text(f"_={value}")[2:]
                if verb in ("local", "declare", "typeset") and self.hidden and "g" not in flags:
                    self.hidden[-1].setdefault(name, (self.values.get(name), name in self.exported))
                    self.values |= {} if match else {name: {}}
                self.associative |= {name} if "A" in flags else set()
                if value and is_array:
                    self._assign_array(name, value[1:-1], bool(adds))
                elif value is not None:
                    key = self.key(name, subscript) if subscript else "0"
                    before = (self.values.get(name, {}).get(key) if subscript else self.get(name)) if adds else ""
                    self.assign(name, str(self.number(value)) if "i" in flags else (before or "") + value, key)
                self.exported |= {name} if verb == "export" or "x" in flags else set()

    def _assign_array(self, name: str, inside: str, adds: bool) -> None:
        array = dict(self.values.get(name, {})) if adds else {}
        for word in tokens(inside, redirects=False):
            if keyed := re.fullmatch(r"\[(.*?)\]=(.*)", word, re.S):
                array[self.key(name, keyed[1])] = self.text(keyed[2])
            else:
                array |= {str(index): text for index, text in enumerate(self.fields(word), len(array))}
        self.values[name] = array

    def _pipeline(self, stages: list[Stage]) -> int:
        """What can be worked out here is, and the rest is left to `start`."""
        given: str | None = None
        programs: list[Command] = []
        status = 0
        for stage in stages:
            self.step(stage.node or stage.redirects[0])
            if stage.joiner == "|&" and programs:
                programs[-1].redirects.append(("2>&", "1"))
            is_simple = stage.node is None or (stage.node.type in SIMPLE and stage.node.type != "test_command")
            command = self._expanded(stage) if is_simple else Command([], {}, self._redirects(stage, []))
            if programs and not is_simple:
                self.defer(" | ".join(source_of(each.node) for each in stages if each.node))
                return 0
            output, lines = self.output, self.input
            self._connect(command, given, is_piped=stage is not stages[-1])
            try:
                found = None if programs else self._command(command) if is_simple else self._compound(stage.node)
                printed = "".join(self.output or ())
            finally:
                is_diverted, self.output, self.input = self.output is not output, output, lines
            if found is None:
                feeds = [("<<<", given.removesuffix("\n"))] if given is not None and not programs else []
                programs.append(command._replace(redirects=feeds + command.redirects))
            elif is_diverted:
                given, kept = printed, [(how, target) for how, target in command.redirects if how in (">", ">>")]
                if kept and kept[-1][1] != "/dev/null":
                    self.start([Command(["printf", "%s", printed] if printed else [], {}, kept[-1:])])
            status = found or 0
        if programs and self.in_substitution:
            raise tools.UnknownError
        return self.start(programs) if programs else status

    def _connect(self, command: Command, given: str | None, is_piped: bool) -> None:
        for how, target in command.redirects:
            path = os.path.join(self.cwd, target)
            if how == "<<<":
                given = target + "\n"
            elif how == "<" and command.argv[:1] in ([], ["read"]) and os.path.isfile(path):
                with open(path, errors="surrogateescape") as file:
                    given = file.read(2**20)
            is_piped |= how in (">", ">>", "&>", "&>>", ">&")
        self.input = self.input if given is None else given.splitlines(keepends=True)
        self.output = [] if is_piped else self.output

    def _command(self, command: Command) -> int | None:
        """None for a program."""
        if not command.argv:
            return self.status
        if command.argv[0] in self.functions:
            return self._call(command)
        for handler in (self.intercept, self._builtin):
            if (status := handler(command)) is not None:
                return status
        text = tools.printed(self, command.argv, None if self.input is None else "".join(self.input))
        if text is not None:
            self.print(text)
        return None if text is None else int(command.argv[0] == "grep" and not text)

    def _call(self, command: Command) -> int:
        (node, file), before = self.functions[command.argv[0]], (self.arguments, self.file)
        self.arguments, self.file = [self.arguments[0], *command.argv[1:]], file
        self.hidden.append({name: (self.values.get(name), name in self.exported) for name in command.environ})
        self.values |= {name: {"0": value} for name, value in command.environ.items()}
        self.exported |= command.environ.keys()
        try:
            return self.statement(node.children_by_field_name("body")[0])
        except Jump as jump:
            if jump.kind != "return":
                raise
            return jump.number
        finally:
            self.arguments, self.file = before
            for name, (value, was_exported) in self.hidden.pop().items():
                self.values.pop(name, None) if value is None else self.values.update({name: value})
                self.exported -= set() if was_exported else {name}

    def _test(self, words: list[str], is_double: bool) -> int:
        try:
            return int(not tools.Test(self, words, is_double).holds)
        except (tools.UnknownError, re.error):
            self.doubt("false")
            return 1

    def _builtin(self, command: Command) -> int | None:
        name, *words = command.argv
        operands = [word for word in words if not word.startswith("-")]
        match command.argv:
            case ["true" | ":" | "false", *_]:
                return int(name == "false")
            case ["break" | "continue" | "return" | "exit", *_]:
                raise Jump(
                    name,
                    int(words[0])
                    if words and words[0].isdecimal()
                    else self.status
                    if name in ("return", "exit")
                    else 1,
                )
            case ["test", *operands] | ["[", *operands, "]"]:
                return self._test(operands, is_double=False)
            case ["echo", *_]:
                flags = words.pop(0) if words and re.fullmatch("-[neE]+", words[0]) else ""
                self.print((unescaped if "e" in flags else str)(" ".join(words)) + "\n" * ("n" not in flags))
            case ["printf", "-v", variable, form, *values]:
                self.assign(variable, tools.printf(form, *values))
            case ["printf", form, *values] if not LATER.search("".join(values)):
                self.print(tools.printf(form, *values))
            case ["eval", *_]:
                return self.run_text(" ".join(words))
            case ["let", *_]:
                return int(not [self.number(word) for word in words or ["0"]][-1])
            case ["shift", *_]:
                if (count := self.number("".join(words) or "1")) >= len(self.arguments):
                    return 1
                del self.arguments[1 : 1 + count]
            case ["set", "--", *rest]:
                self.arguments[1:] = rest
            case ["set", first, *_] if first[:1] not in ("-", "+"):
                self.arguments[1:] = words
            case ["set", first, *_]:
                self.exports_all = first[0] == "-" if "a" in first or "allexport" in words else self.exports_all
                self.stops_on_error = first[0] == "-" if "e" in first or "errexit" in words else self.stops_on_error
            case ["unset", *_]:
                self.values |= {variable: {} for variable in operands}
            case ["cd" | "pushd" | "popd", *_]:
                self._change_folder(name, operands or words)
            case ["getopts", letters, variable, *rest]:
                return self._getopts(letters, variable, rest or self.arguments[1:])
            case ["read" | "mapfile" | "readarray", *_]:
                return self._read(command)
            case ["which" | "type" | "hash" | "command", *_] if operands:
                found = shutil.which(operands[0]) or operands[0] * (operands[0] in ("tmux", *self.functions))
                self.print(f"{found}\n" * bool(found))
                return int(not found)
            case _:
                return None
        return 0

    def _change_folder(self, verb: str, words: list[str]) -> None:
        stack = list(self.values.get("DIRSTACK", {}).values())
        if verb == "popd":
            words = [stack.pop()] if stack else ["."]
        self.values["DIRSTACK"] = {str(i): path for i, path in enumerate(stack + [self.cwd] * (verb == "pushd"))}
        target = (self.get("OLDPWD") or ".") if words == ["-"] else words[0] if words else os.path.expanduser("~")
        self.values["OLDPWD"] = {"0": self.cwd}
        self.cwd = os.path.normpath(os.path.join(self.cwd, target))

    def _getopts(self, letters: str, variable: str, words: list[str]) -> int:
        index = self.number(self.get("OPTIND") or "1")
        word = words[index - 1] if index <= len(words) else ""
        if not re.match("-.", word) or word == "--":
            self.assign("OPTIND", str(index + (word == "--")))
            return 1
        letter, rest = word[self.option_offset], word[self.option_offset + 1 :]
        takes_value, value = f"{letter}:" in letters, rest
        if takes_value and not rest:
            value, index = "".join(words[index : index + 1]), index + 1
        is_done = takes_value or not rest
        self.option_offset = 1 if is_done else self.option_offset + 1
        self.assign("OPTIND", str(index + is_done))
        self.assign("OPTARG", value if takes_value else letter)
        self.assign(variable, letter if letter in letters.replace(":", "") else "?")
        return 0

    def _read(self, command: Command) -> int:
        words = command.argv[1:]
        names = [
            w
            for before, w in zip(["", *words], words, strict=False)
            if not re.match("-", w) and not re.fullmatch(r"-\w*[pdnt]", before)
        ]
        if self.input is None and names:
            self.doubt("an empty answer")
        if command.argv[0] != "read":
            self.values["".join(names) or "MAPFILE"] = {
                str(i): line.rstrip("\n") for i, line in enumerate(self.input or ())
            }
            return 0
        line = self.input.pop(0) if self.input else ""
        marks = command.environ.get("IFS", self.separators)
        is_array, blanks = any(re.fullmatch(r"-\w*a", word) for word in words), "".join(set(marks) & set(" \t"))
        parts = [line.rstrip("\n").strip(blanks)]
        if marks and (is_array or len(names) > 1):
            between = f"[{blanks}]*[{re.escape(marks)}][{blanks}]*" if blanks else f"[{re.escape(marks)}]"
            parts = re.split(between, parts[0], maxsplit=0 if is_array else len(names) - 1)
        for index, name in enumerate(names or ["REPLY"]):
            self.values[name] = {
                str(i): part for i, part in enumerate(parts if is_array else (parts[index:] or [""])[:1])
            }
        return int(not line.endswith("\n"))

    def _rounds(self, node: Node) -> Iterator[None]:
        """Yields once for each time that a loop's body runs."""
        body = node.children_by_field_name("body")[0]
        if node.type == "for_statement":
            listed = node.children_by_field_name("value")
            words = (
                (node.text or b"")[listed[0].start_byte - node.start_byte : listed[-1].end_byte - node.start_byte]
                if listed
                else b'"$@"'
            )
            values = [value for word in tokens(os.fsdecode(words), redirects=False) for value in self.fields(word)]
            if LATER.search("".join(values)):
                self.defer(source_of(node))
                return
            for value in values:
                self.values[source_of(node.children_by_field_name("variable")[0])] = {"0": value}
                yield
        elif node.type == "c_style_for_statement":
            head = os.fsdecode((node.text or b"")[: body.start_byte - node.start_byte])
            first, condition, change = head[head.index("((") + 2 : head.rindex("))")].split(";")
            self.number(first)
            while self.number(condition.strip() or "1"):
                yield
                self.number(change)
        elif self.follows(node):
            while self._holds(statements(node, before=("do_group",))) == (node.children[0].type == "while"):
                yield

    def _loop(self, node: Node) -> None:
        status = 0
        for _ in self._rounds(node):
            self.step(node)
            try:
                status = self.block(statements(node.children_by_field_name("body")[0]))
            except Jump as jump:
                if jump.kind not in ("break", "continue"):
                    raise
                if jump.number > 1:
                    raise Jump(jump.kind, jump.number - 1) from None
                if jump.kind == "break":
                    break
        self.status = status

    def _if(self, node: Node) -> None:
        for clause in (node, *(child for child in node.children if child.type in ("elif_clause", "else_clause"))):
            is_else = clause.type == "else_clause"
            if is_else or self._holds(statements(clause, before=("then",))):
                self.block(statements(clause, "else" if is_else else "then", ("elif_clause", "else_clause")))
                return
        self.status = 0

    def _case(self, node: Node) -> None:
        value, falls, self.status = self.text(source_of(node.children_by_field_name("value")[0])), False, 0
        for item in (child for child in node.children if child.type == "case_item"):
            end = next(child.start_byte for child in item.children if child.type == ")") - item.start_byte
            head = os.fsdecode((item.text or b"")[:end]).removeprefix("(").replace("\\\n", "")
            patterns = re.findall(r"""(?:'[^']*'|"[^"]*"|\\.|[^|\s])+""", head)
            if falls or any(re.fullmatch(self.pattern(pattern), value) for pattern in patterns):
                self.block(statements(item, ")"))
                falls = item.children[-1].type == ";&"
                if item.children[-1].type not in (";&", ";;&"):
                    return

    def _compound(self, node: Node | None) -> int:
        assert node
        text = source_of(node)
        if text.startswith("((") and node.type != "subshell":
            return int(not self.number(text[2:-2]))
        match node.type:
            case "test_command" if text.startswith("[["):
                return self._test(list(tokens(text[2:-2], redirects=False)), is_double=True)
            case "test_command":
                return self._test([it for word in tokens(text[1:-1], False) for it in self.fields(word)], False)
            case "function_definition":
                self.functions[source_of(node.children_by_field_name("name")[0])] = (node, self.file)
                return 0
            case "subshell":
                child = self.fork()
                try:
                    child.block(statements(node))
                except Jump as jump:
                    child.status = jump.number
                self.join(child)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                self._loop(node)
            case "if_statement":
                self._if(node)
            case "case_statement":
                self._case(node)
            case _:
                self.block(statements(node))
        return self.status
