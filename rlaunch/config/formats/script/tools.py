"""What `test` decides, and what the small programs that scripts compute with would print."""

import getopt
import operator
import os
import re
import shlex
import socket
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path

from rlaunch.config.formats.draft import placeholder
from rlaunch.config.formats.script.words import LATER, MAX_WORDS, ScriptError, Variables, unescaped

_FILE_TESTS: dict[str, Callable[[str], bool]] = {
    "-e": os.path.exists, "-f": os.path.isfile, "-d": os.path.isdir, "-L": os.path.islink, "-h": os.path.islink,
    "-r": lambda path: os.access(path, os.R_OK), "-w": lambda path: os.access(path, os.W_OK),
    "-x": lambda path: os.access(path, os.X_OK), "-s": lambda path: os.path.exists(path) and os.path.getsize(path) > 0,
}  # fmt: skip
_NUMBER_TESTS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_TEXT_TESTS = {"=": operator.eq, "==": operator.eq, "!=": operator.ne, "<": operator.lt, ">": operator.gt}


class UnknownError(Exception):
    """Only running something would tell."""


class Test:
    """`[[`, whose words come as they were typed, or `[`, whose words are expanded already."""

    def __init__(self, shell: Variables, words: list[str], is_double: bool) -> None:
        self._shell, self._is_double = shell, is_double
        self._text = shell.text if is_double else str
        self.holds = self._holds(words)

    def _holds(self, words: list[str]) -> bool:
        for joiner, combine in zip(("||", "&&") if self._is_double else ("-o", "-a"), (any, all), strict=True):
            groups, depth = [list[str]()], 0
            for word in words:
                depth += (word == "(") - (word == ")")
                groups.append([]) if word == joiner and not depth else groups[-1].append(word)
            if len(groups) > 1 and all(groups):
                return combine(map(self._holds, groups))
        match words:
            case [left, how, right] if how in (*_NUMBER_TESTS, *_TEXT_TESTS, "=~"):
                return self._compares(self._text(left), how, right)
            case ["!", _, *_]:
                return not self._holds(words[1:])
            case ["(", *inside, ")"]:
                return self._holds(inside)
            case ["-z" | "-n" as how, word]:
                return bool(self._text(word)) == (how == "-n")
            case ["-v", name]:
                return self._shell.get(name) is not None
            case [how, path] if how in _FILE_TESTS:
                return bool(path := self._text(path)) and _FILE_TESTS[how](os.path.join(self._shell.cwd, path))
            case [word]:
                return bool(self._text(word))
        return False

    def _compares(self, left: str, how: str, word: str) -> bool:
        right = self._text(word)
        if LATER.search(left + right) and left and right:
            raise UnknownError
        if how in _NUMBER_TESTS:
            is_valid = self._is_double or all(re.fullmatch(r"\s*[-+]?\d+\s*", side) for side in (left, right))
            number = self._shell.number if self._is_double else int
            return is_valid and _NUMBER_TESTS[how](number(left), number(right))
        if how == "=~":
            pattern = self._shell.pattern(word, is_regex=True)
            for name, members in {"digit": r"\d", "space": r"\s", "alpha": "a-zA-Z", "alnum": r"a-zA-Z\d"}.items():
                pattern = pattern.replace(f"[:{name}:]", members)
            found = re.search(pattern, left)
            groups = [found[0], *found.groups("")] if found else []
            self._shell.values["BASH_REMATCH"] = {str(index): group for index, group in enumerate(groups)}
            return bool(found)
        if self._is_double and how in ("=", "==", "!="):
            return bool(re.fullmatch(self._shell.pattern(word), left)) == (how != "!=")
        return _TEXT_TESTS[how](left, right)


def printf(form: str, *values: str) -> str:
    queue, text = list(values), ""

    def filled(match: re.Match[str]) -> str:
        value = queue.pop(0) if queue and match[2] != "%" else ""
        if match[2] in "%qb":
            return {"%": "%", "q": shlex.quote(value), "b": unescaped(value)}[match[2]]
        return match[0] % (value if match[2] == "s" else int(value or 0) if match[2] in "dix" else float(value or 0))

    while True:
        count, text = (
            len(queue),
            text + re.sub(r"%([-+ 0#]*\d{0,3}(?:\.\d{1,3})?)([%sdixfegqb])", filled, unescaped(form)),
        )
        if len(queue) in (0, count):
            return text


def _seq(words: list[str]) -> str:
    numbers = [word for word in words if re.fullmatch(r"-?[\d.]+", word)]
    options = dict(getopt.getopt([word for word in words if word not in numbers], "ws:f:")[0])
    first, step, last = map(Decimal, [*numbers[:-1], "1", "1"][:2] + numbers[-1:])
    if (count := int((last - first) / step + 1)) > MAX_WORDS:
        raise ScriptError(f"seq counts more than {MAX_WORDS:,} numbers, the limit. Use fewer.")
    items = [printf(options.get("-f", "%s"), str(first + step * index)) for index in range(count)]
    width = max(map(len, items), default=0) * ("-w" in options)
    return options.get("-s", "\n").join(item.zfill(width) for item in items) + "\n" * bool(items)


def _getopt(words: list[str]) -> str:
    own, rest = getopt.getopt(words, "o:l:n:aq", ["options=", "longoptions=", "name=", "alternative"])
    short = next((value for flag, value in own if flag in ("-o", "--options")), None)
    short = rest.pop(0) if short is None else short
    long = [name for flag, value in own if flag in ("-l", "--longoptions") for name in value.split(",")]
    found, rest = getopt.gnu_getopt(rest, short, [re.sub(":+$", "=", name) for name in long])
    takes_value = {f"--{name.rstrip(':')}" for name in long if name.endswith(":")}
    takes_value |= {f"-{letter}" for letter in re.findall(r"(\w):", short)}
    return shlex.join([*(word for pair in found for word in pair[: 1 + (pair[0] in takes_value)]), "--", *rest])


def _cut(words: list[str], lines: list[str]) -> str:
    options = dict(getopt.getopt(words, "d:f:")[0])
    mark, (first, dash, last) = options.get("-d", "\t"), options["-f"].partition("-")
    part = slice(int(first or 1) - 1, int(last) if last else None if dash else int(first))
    return "".join(f"{mark.join(line.split(mark)[part]) if mark in line else line}\n" for line in lines)


def _letters(text: str) -> str:
    text = unescaped(text.replace("[:upper:]", "A-Z").replace("[:lower:]", "a-z"))
    if "[:" in text:
        raise UnknownError
    return re.sub(r"(\w)-(\w)", lambda span: "".join(map(chr, range(ord(span[1]), ord(span[2]) + 1))), text)


def _printed(shell: Variables, argv: list[str], given: str | None) -> str:
    lines = (given or "").splitlines()
    match argv:
        case ["pwd", *flags]:
            return (os.path.realpath(shell.cwd) if "-P" in flags else shell.cwd) + "\n"
        case ["seq", *words]:
            return _seq(words)
        case ["expr", *words]:
            return f"{shell.number(' '.join(words))}\n"
        case ["getopt", *words]:
            return _getopt(words)
        case ["dirname", path] | ["dirname", "--", path]:
            return (os.path.dirname(path.rstrip("/")) or "./"[path.startswith("/")]) + "\n"
        case ["basename", "--", path, *suffix] | ["basename", path, *suffix] if not path.startswith("-"):
            return os.path.basename(path.rstrip("/")).removesuffix("".join(suffix)) + "\n"
        case ["realpath", path] | ["realpath" | "readlink", "-f" | "-m" | "-e", path] | ["readlink", "-f", "--", path]:
            return os.path.realpath(os.path.join(shell.cwd, path)) + "\n"
        case ["git", "rev-parse", "--show-toplevel"]:
            return f"{next(it for it in (Path(shell.cwd), *Path(shell.cwd).parents) if (it / '.git').exists())}\n"
        case ["nproc", *_]:
            return f"{os.cpu_count()}\n"
        case ["hostname"]:
            return socket.gethostname() + "\n"
        case ["uname"] | ["uname", "-s"]:
            return os.uname().sysname + "\n"
        case ["date", *words]:  # a script takes the time to tell its runs apart, or as a seed
            return placeholder("seed" if re.fullmatch(r"\+(%[sN])+", "".join(words)) else "run_name") + "\n"
        case _ if given is None:
            raise UnknownError
        case ["cat"]:
            return given
        case ["rev"]:
            return "".join(f"{line[::-1]}\n" for line in lines)
        case ["cut", *words]:
            return _cut(words, lines)
        case ["tr", "-d", old]:
            return given.translate(dict.fromkeys(map(ord, _letters(old))))
        case ["tr", old, new]:
            old, new = _letters(old), _letters(new)
            return given.translate(str.maketrans(old, new.ljust(len(old), new[-1])[: len(old)]))
        case ["wc", "-l" | "-w" as unit]:
            return f"{len(lines if unit == '-l' else given.split())}\n"
        case ["grep", *_, pattern] if not re.search(r"[\\+?(|{]", pattern) and set(argv[1:-1]) <= {"-q"}:
            return "".join(f"{line}\n" for line in lines if re.search(pattern, line))
    raise UnknownError


def printed(shell: Variables, argv: list[str], given: str | None) -> str | None:
    """What the program would print with this input. None if that takes running it."""
    if LATER.search("".join([*argv, given or ""])):
        return None
    try:
        return _printed(shell, argv, given)
    except (UnknownError, getopt.GetoptError, re.error, ValueError, LookupError, ArithmeticError, StopIteration):
        return None
