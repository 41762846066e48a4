"""A shell's variables, and what bash makes of a word: quotes, braces, parameters, arithmetic and patterns.

A value that only a launch can know, such as a program's output, is carried through as a mark around its shell text.
"""

import ast
import fnmatch
import glob
import operator
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from rlaunch.config.formats.draft import OPEN

MAX_WORDS, MAX_CHARACTERS = 100_000, 1_000_000
LATER = re.compile("\ue000([0-9a-f]*)\ue001")
NAME = r"[A-Za-z_]\w*"
REDIRECT = re.compile(r"\d*(?:>&|<&|>>|>\||<<<|<>|>|<)(?!\()|&>>?")
_OPENER = re.compile(r"""\$\{|[$<>]?\(|\$'|['"`]""")
_CLOSERS = {"(": ")", "{": "}"}
_PARAMETER = re.compile(rf"\$({NAME}|[\d@*#?$!-])")
_EXPANSION = re.compile(
    rf"([#!]?)({NAME}|\d+|[@*#?$!])(?:\[(.*?)\])?(:?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|$)(.*)", re.S
)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_, ast.BitXor: operator.xor, ast.RShift: operator.rshift, ast.USub: operator.neg,
    ast.UAdd: operator.pos, ast.Invert: operator.not_, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge, ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.LShift: lambda a, b: a << (b & 63),
    ast.Pow: lambda a, b: pow(a, abs(b), 2**64), ast.Div: lambda a, b: abs(a) // abs(b) * (1 if a * b > 0 else -1),
    ast.Mod: lambda a, b: abs(a) % abs(b) * (1 if a > 0 else -1),
}  # fmt: skip


class ScriptError(Exception):
    """The script cannot be followed any further. The message names the cause and the fix."""


def later(shell_text: str) -> str:
    return f"\ue000{os.fsencode(shell_text).hex()}\ue001"


def shown(text: str) -> str:
    return LATER.sub(lambda mark: os.fsdecode(bytes.fromhex(mark[1])), text)


def quote(word: str) -> str:
    """As a word of a shell that runs at launch."""
    parts = LATER.split(word)
    parts[::2] = [part and shlex.quote(part) for part in parts[::2]]
    parts[1::2] = [f'"{it}"' if (it := os.fsdecode(bytes.fromhex(part)))[0] == "$" else it for part in parts[1::2]]
    return "".join(parts) or "''"


def end_of(text: str, start: int) -> int:
    """Where the quote or bracket that opens at `start` has closed."""
    opener = (_OPENER.match(text, start) or [text[start]])[0]
    closer, at = _CLOSERS.get(opener[-1], opener[-1]), start + len(opener)
    while at < len(text) and text[at] != closer:
        inner = None if closer in "'`" else _OPENER.match(text, at)
        if inner and (closer != '"' or inner[0] in ("${", "$(", "`")):
            at = end_of(text, at)
        else:
            at += 1 + (text[at] == "\\" and opener != "'")
    if at >= len(text):
        raise ScriptError(f"{opener} is never closed. Add its {closer}.")
    return at + 1


def _top_level(text: str) -> Iterator[int]:
    """The positions that are in no quote, bracket or escape."""
    at = 0
    while at < len(text):
        if (opener := _OPENER.match(text, at)) and opener[0] != "(":
            at = end_of(text, at)
        elif text[at] == "\\":
            at += 2
        else:
            yield at
            at += 1


def tokens(text: str, redirects: bool = True) -> Iterator[str]:
    """The words of one command as they were typed, and its redirection operators."""
    at = 0
    while at < len(text):
        if skipped := re.compile(r"\s+|\\\n|#.*").match(text, at):
            at = skipped.end()
            continue
        start = at
        if redirects and (redirect := REDIRECT.match(text, at)):
            at = redirect.end()
        else:
            while at < len(text) and text[at] not in " \t\n":
                if (opener := _OPENER.match(text, at)) and (opener[0] != "(" or text[at - 1 : at] == "="):
                    at = end_of(text, at)
                elif redirects and text[at] in "<>&" and at > start:
                    break
                else:
                    at += 1 + (text[at] == "\\")
        yield text[start:at].removesuffix("\\\n")


def _braces(word: str) -> list[str]:
    opened: list[list[int]] = []
    for at in _top_level(word) if "{" in word else ():
        if word[at] == "{":
            opened.append([at])
        elif word[at] == "," and opened:
            opened[-1].append(at)
        elif word[at] == "}" and opened:
            cuts = [*opened.pop(), at]
            items = [word[start + 1 : end] for start, end in pairwise(cuts)]
            if span := re.fullmatch(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?", word[cuts[0] + 1 : at]):
                first, last, step = int(span[1]), int(span[2]), int(span[3] or 1) or 1
                width = max(len(end) if re.match(r"-?0\d", end) else 0 for end in (span[1], span[2]))
                numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
                items = [f"{number:0{width}}" for number in numbers[: MAX_WORDS + 1]]
            elif len(items) == 1:
                continue
            words: list[str] = []
            for item in items:
                words += _braces(word[: cuts[0]] + item + word[at + 1 :])
                if len(words) > MAX_WORDS:
                    raise ScriptError(f"this makes more than {MAX_WORDS:,} words, the limit. Use fewer.")
            return words
    return [word]


def unescaped(text: str) -> str:
    """As in $'...' and printf."""
    with suppress(UnicodeError):
        text = re.sub(r"\\(?![\\abfnrtv0-7xu'\"])", r"\\\\", text.replace("\\e", "\x1b").replace("\\\\", "\\x5c"))
        return text.encode("latin-1", "backslashreplace").decode("unicode_escape")
    return text


class Piece(NamedTuple):
    text: str | None  # None parts two items of an array
    is_quoted: bool
    splits: bool = False


@dataclass
class Variables:
    """Subclasses say what a command would print, and what stands for a variable that the script did not set."""

    cwd: str
    values: dict[str, dict[str, str]] = field(default_factory=dict)  # a plain value is an array's item "0"
    associative: set[str] = field(default_factory=set)
    arguments: list[str] = field(default_factory=list)  # from $0

    def output_of(self, source: str) -> str:
        raise NotImplementedError

    def with_definitions(self, source: str) -> str:
        raise NotImplementedError

    def inherited(self, name: str, has_default: bool) -> str | None:
        raise NotImplementedError

    def assign(self, name: str, value: str, key: str = "0") -> None:
        if len(value) > MAX_CHARACTERS:
            raise ScriptError(f"${name} is longer than {MAX_CHARACTERS:,} characters, the limit.")
        self.values[name] = {**self.values.get(name, {}), key: value}

    def get(self, name: str, has_default: bool = True) -> str | None:
        if name.isdecimal() and int(name) < len(self.arguments):
            return self.arguments[int(name)]
        if name == "#":
            return str(len(self.arguments) - 1)
        return self.values[name].get("0") if name in self.values else self.inherited(name, has_default)

    def key(self, name: str, subscript: str) -> str:
        if name in self.associative:
            return self.text(subscript)
        index = self.number(subscript)
        return str(index + len(self.values.get(name, ())) if index < 0 else index)

    def number(self, expression: str) -> int:
        """Bash's arithmetic is near enough to Python's for Python's parser."""
        text = self.text(expression, in_quotes=True).replace('"', "").strip()
        if LATER.search(text) or OPEN in text:
            raise ScriptError(
                f"the value of `{expression.strip()}` is not known before the script runs. Write a number."
            )
        if len(steps := re.split(r",(?![^()]*\))", text)) > 1:
            return [self.number(step) for step in steps][-1]
        if (step := re.fullmatch(rf"(\+\+|--)?({NAME})(\+\+|--)?", text)) and (step[1] or step[3]):
            value = self.number(f"{step[2]} {(step[1] or step[3])[0]}= 1")
            return value if step[1] else value - int(f"{step[3][0]}1")
        if change := re.fullmatch(rf"({NAME})\s*([-+*/%]?)=(?!=)(.*)", text, re.S):
            value = self.number(f"{change[1]} {change[2]} ({change[3]})" if change[2] else change[3])
            self.assign(change[1], str(value))
            return value
        if choice := re.fullmatch(r"([^?]+)\?([^:]+):(.+)", text, re.S):
            return self.number(choice[2] if self.number(choice[1]) else choice[3])
        try:
            text = re.sub(r"\b(?:(\d+)#(\w+)|0(\d+))", lambda n: str(int(n[2] or n[3], int(n[1] or 8))), text)
            text = re.sub(rf"\b{NAME}", r"_\g<0>", re.sub(r"!(?!=)", "~", " ".join(text.split())))
            return self._value(ast.parse(text.replace("&&", " and ").replace("||", " or ") or "0", mode="eval").body)
        except (SyntaxError, KeyError, ValueError, ZeroDivisionError):
            raise ScriptError(
                f"`{expression.strip()}` is not arithmetic on whole numbers here. Check its variables."
            ) from None

    def _value(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(int(value)):
                return value
            case ast.Name(name):
                return self.number(self.get(name[1:], has_default=False) or "0")
            case ast.Subscript(ast.Name(name), index):
                return self.number(self.values.get(name[1:], {}).get(str(self._value(index)), "0"))
            case ast.UnaryOp(op, operand):
                return int(_OPERATORS[type(op)](self._value(operand)))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return (int(_OPERATORS[type(op)](self._value(left), self._value(right))) + 2**63) % 2**64 - 2**63
            case ast.BoolOp(op, operands):
                return int((all if isinstance(op, ast.And) else any)(map(self._value, operands)))
        raise ValueError(node)

    def pattern(self, word: str, is_regex: bool = False) -> str:
        """A regular expression, in which what was quoted is literal."""
        if is_regex:
            return "".join(re.escape(p.text or "") if p.is_quoted else p.text or "" for p in self._pieces(word, False))
        text = "".join(glob.escape(p.text or "") if p.is_quoted else p.text or "" for p in self._pieces(word, False))
        return fnmatch.translate(text.replace("[^", "[!")).removesuffix(r"\Z").removesuffix(r"\z")

    def _edited(self, value: str, how: str, operand: str) -> str:
        if how[0] in "#%":
            pattern, cuts = re.compile(self.pattern(operand)), range(len(value) + 1)
            for cut in reversed(cuts) if how in ("##", "%") else cuts:
                if pattern.fullmatch(value[:cut] if how[0] == "#" else value[cut:]):
                    return value[cut:] if how[0] == "#" else value[:cut]
            return value
        if how[0] == "/":
            cut = next((at for at in _top_level(operand) if operand[at] == "/"), len(operand))
            old, new = self.pattern(operand[:cut]), self.text(operand[cut + 1 :])
            old = {"/#": f"^{old}", "/%": f"{old}$"}.get(how, old)
            return re.sub(old, lambda _: new, value, count=how != "//") if cut or how[-1] != "/" else value
        end = len(value) if len(how) == 2 else 1
        return (value[:end].upper() if how[0] == "^" else value[:end].lower()) + value[end:]

    def _parameter(self, inside: str, in_quotes: bool) -> list[Piece]:
        if not (match := _EXPANSION.fullmatch(inside)):
            raise ScriptError(f"import cannot follow ${{{inside}}}. Write it more plainly.")
        prefix, name, subscript, how, operand = match.groups()
        if prefix == "!" and subscript is None:
            name = self.get(name) or "_"
        every = name if name in "@*" else subscript if subscript in ("@", "*") else None
        if name in "@*":
            items = self.arguments[how != ":" :]
        elif every:
            array = self.values.get(name, {})
            keys = list(array) if name in self.associative else sorted(array, key=int)
            items = keys if prefix == "!" else [array[key] for key in keys]
        else:
            value = self.values.get(name, {}).get(self.key(name, subscript)) if subscript else None
            value = value if subscript else self.get(name, has_default=how[-1:] in ("-", "=", "+", "?"))
            items = [] if value is None else [value]
        is_set = any(items) if how[:1] == ":" else bool(items)
        if LATER.search("".join(items)) and not every and (prefix == "#" or (how and how[-1] not in "-=?+")):
            source = self.with_definitions(f'printf %s "${{{inside}}}"')
            return [Piece(later(f"$({source})"), True)]
        if prefix == "#":
            items = [str(len(items) if every else len("".join(items)))]
        elif how[-1:] in ("-", "+") and is_set == (how[-1] == "+"):
            return [piece._replace(splits=not piece.is_quoted) for piece in self._pieces(operand, in_quotes, True)]
        elif how[-1:] == "+":
            items = []
        elif how[-1:] == "=" and not is_set:
            self.assign(name, self.text(operand))
            items = [self.get(name) or ""]
        elif how[-1:] == "?" and not is_set:
            raise ScriptError(
                f"${name} is not set ({self.text(operand) or 'it is required'}). Set it, or pass it after `--`."
            )
        elif how == ":":
            start, _, length = operand.partition(":")
            whole: Any = items if every else "".join(items)
            part = whole[self.number(start) :][: self.number(length) if length else None]
            items = part if every else [part]
        elif how and how[-1] not in "-=?":
            items = [self._edited(item, how, operand) for item in items]
        if every == "*" and in_quotes:
            items = [self.separators[:1].join(items)]
        pieces = [piece for item in items for piece in (Piece(None, False), Piece(item, in_quotes, not in_quotes))]
        return pieces[1:] or [Piece("", in_quotes and every != "@")]

    @property
    def separators(self) -> str:
        return self.values.get("IFS", {}).get("0", " \t\n")

    def _pieces(self, word: str, in_quotes: bool, drops_quotes: bool = False) -> Iterator[Piece]:
        at, is_assignment = 0, bool(re.match(rf"{NAME}=", word))
        while at < len(word):
            start, found = at, _OPENER.match(word, at)
            opener = found[0] if found and found[0] != "(" else ""
            if in_quotes and opener not in ("${", "$(", "`", '"' * drops_quotes):
                opener = ""
            at = end_of(word, at) if opener else at + 1
            inside = word[start + len(opener) : at - 1]
            if opener == "${":
                yield from self._parameter(inside, in_quotes)
            elif opener == "$(" and inside[:1] == "(" and end_of(inside, 0) == len(inside):
                yield Piece(str(self.number(inside[1:-1])), True)
            elif opener in ("$(", "`"):
                source = re.sub(r"\\([`$\\])", r"\1", inside) if opener == "`" else inside
                yield Piece(self.output_of(source), in_quotes, not in_quotes)
            elif opener in ("<(", ">("):
                inside = re.sub(rf"\$\{{?({NAME})\}}?", lambda name: self.get(name[1]) or "", inside)
                yield Piece(later(f"{opener}{shown(inside)})"), True)
            elif opener == '"':
                yield from self._pieces(inside, True) if inside else [Piece("", True)]
            elif opener:
                yield Piece(inside if opener == "'" else unescaped(inside), True)
            elif word[start] == "\\" and at < len(word) and (not in_quotes or word[at] in '$`"\\\n'):
                yield Piece(word[at].replace("\n", ""), word[at] != "\n")
                at += 1
            elif plain := _PARAMETER.match(word, start):
                yield from self._parameter(plain[1], in_quotes)
                at = plain.end()
            elif old := re.compile(r"\$\[([^]]*)\]").match(word, start):
                yield Piece(str(self.number(old[1])), True)
                at = old.end()
            elif (
                not in_quotes
                and (start == 0 or (is_assignment and (word[start - 1] == ":" or word.index("=") == start - 1)))
                and (home := re.compile(r"~[\w.-]*(?=$|[/:])").match(word, start))
            ):
                yield Piece(os.path.expanduser(home[0]), True)
                at = home.end()
            else:
                yield Piece(word[start], in_quotes)

    def text(self, word: str, in_quotes: bool = False) -> str:
        """Where a shell neither splits nor matches files, as in an assignment."""
        return "".join(" " if piece.text is None else piece.text for piece in self._pieces(word, in_quotes))

    def _split(self, word: str) -> Iterator[list[Piece]]:
        current: list[Piece] = []
        for piece in self._pieces(word, False):
            parts = [piece.text or ""]
            if piece.text is None or (piece.splits and self.separators):
                parts = (
                    re.split(f"[{re.escape(self.separators or ' ')}]", piece.text)
                    if piece.text is not None
                    else ["", ""]
                )
            for index, part in enumerate(parts):
                if index and current:
                    yield current
                    current = []
                current += [Piece(part, piece.is_quoted)] * bool(part or piece.is_quoted)
        yield from [current] * bool(current)

    def fields(self, word: str, at_launch: bool = False) -> list[str]:
        """With `at_launch`, a `*` is left to the shell that will run the command, when other files may exist."""
        result = []
        for pieces in (pieces for alternative in _braces(word) for pieces in self._split(alternative)):
            texts = [(piece.text or "", piece.is_quoted) for piece in pieces]
            pattern = "".join(glob.escape(text) if is_quoted else text for text, is_quoted in texts)
            bare, plain = "".join(text for text, is_quoted in texts if not is_quoted), "".join(t for t, _ in texts)
            if at_launch and "*" in bare:
                result.append(
                    "".join(text if is_quoted else text.replace("*", later("*")) for text, is_quoted in texts)
                )
            else:
                result += (glob.has_magic(bare) and sorted(glob.glob(pattern, root_dir=self.cwd))) or [plain]
        return result
