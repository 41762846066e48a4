"""Lines that were written for a shell, as a process's command. Only a line of certain meaning runs without one."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PLAIN_WORD = re.compile(r"""(?:[\w@%+=:,./-]|'[^'\n]*'|"[^"$`\\!\n]*")++""")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=", re.ASCII)
# Keywords, builtins, and the functions that environment managers define.
_OF_THE_SHELL = re.compile(
    r"[.:\[]|alias|bg|bind|break|builtin|case|cd|command|conda|continue|coproc|deactivate|declare|dirs|disown|do|done"
    r"|echo|elif|else|enable|esac|eval|exec|exit|export|false|fc|fg|fi|for|function|getopts|hash|help|history|if|jobs"
    r"|kill|let|local|logout|mamba|mapfile|micromamba|ml|module|popd|printf|pushd|pwd|read|readarray|readonly|return"
    r"|select|set|shift|shopt|source|test|then|time|times|trap|true|type|typeset|ulimit|umask|unalias|unset|until|wait"
    r"|while|workon"
)
_PREPARES = re.compile(r"[.]|source|cd|export|unset|alias|ulimit|clear|reset|workon|module|conda|mamba|micromamba")
_VIEWER = re.compile(
    r"[bh]?top|nvi?top|glances|watch|tensorboard|less|n?vim?|nano|emacs|ranger|lazygit|tig|jupyter(-lab|-notebook)?"
)
_VIEWING = re.compile(
    r"(tail|journalctl)\b.* -(\w*[fF]|-follow)\b|nvidia-smi\b.* (-l|--loop|[dp]mon)|gpustat\b.* -(i|-watch)"
    r"|python3? -m tensorboard\.main\b"
)
_PRINTS_OR_SLEEPS = re.compile(r"(echo|sleep|ls|pwd|date)( [^>]*)?")
_PROMPT = re.compile(
    r"(\S*/)?((ba|z|fi|da)?sh|i?python[\d.]*)( -+[a-z]+)*|ssh( -[bcDEeFIiJLlmOopRSWw] ?\S+| -\w+)* [^\s-]\S*"
    r"|(poetry|pipenv|pixi|hatch) shell|(singularity|apptainer) shell .*|nix-shell( \S+)?|nix develop( \S+)?"
    r"|(sudo )?su( -)?( \w+)?|sudo -[is]|(docker|podman|kubectl|srun) .* (\S*/)?(ba|z)?sh"
)
_OPERATOR = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|\d*[<>]&|&>|(?<!\S)#.*|(\|\||&&|\|&?|[;&\n`]|\$\()""")
_STOCK_EXPORTS = re.compile(r"VIRTUAL_ENV\w*|PATH|PS1|PYTHONHOME|(TCL|TK)_LIBRARY|PKG_CONFIG_PATH")
_HEREDOC_END = "END_OF_INPUT"


class Simple(NamedTuple):
    assignments: dict[str, str]
    argv: list[str]


def plain_words(line: str) -> list[str] | None:
    """The words as typed, if a shell would do nothing to them but remove their quotes."""
    return _PLAIN_WORD.findall(line) if not _PLAIN_WORD.sub("", line).strip(" \t") else None


def assignments(words: list[str]) -> dict[str, str]:
    """The `NAME=value` words that lead `words`."""
    count = next((index for index, word in enumerate(words) if not _ASSIGNMENT.match(word)), len(words))
    return dict(shlex.split(word)[0].split("=", 1) for word in words[:count])


def simple_command(line: str) -> Simple | None:
    """None where a shell might do more than start a program that it finds on PATH."""
    words = plain_words(line) or []
    variables = assignments(words)
    argv = [shlex.split(word)[0] for word in words[len(variables) :]]
    if not argv or "PATH" in variables or _OF_THE_SHELL.fullmatch(argv[0]):
        return None
    # A script that is named by its path may lack a #! line, and only a shell runs it then.
    return Simple(variables, argv) if re.fullmatch(r"\w[\w.+-]*|\S*/python[\d.]*", argv[0]) else None


def operators(line: str) -> list[str]:
    return [found for found in _OPERATOR.findall(line) if found]


def commands_in(line: str) -> Iterator[str]:
    """Roughly the commands of a line, each without its leading variables. It serves only to recognise programs."""
    marked = _OPERATOR.sub(lambda match: "\0" if match[1] else "" if match[0][0] == "#" else match[0], line)
    for command in marked.split("\0"):
        if command := re.sub(r"^(\w+=\S*\s+|nohup\s+|exec\s+)*+", "", command.strip()):
            yield command


def _program(command: str) -> str:
    return os.path.basename(command.split()[0])


def _only_prepares(command: str) -> bool:
    return bool(_PREPARES.fullmatch(_program(command))) and not re.match(
        r"\w*(conda|mamba)\s+(?!(de)?activate)", command
    )


def _only_shows(command: str) -> bool:
    return bool(_VIEWER.fullmatch(_program(command)) or _VIEWING.match(command) or _PROMPT.fullmatch(command))


def is_idle(lines: list[str]) -> bool:
    """Whether the lines only prepare a shell. One that sources a file of the user's may do anything."""
    commands = [command for line in lines for command in commands_in(line)]
    sourced = [command for command in commands if _program(command) in (".", "source")]
    return all(map(_only_prepares, commands)) and all(re.search(r"activate\b|rc$|env$", text) for text in sourced)


def is_viewer(lines: list[str]) -> bool:
    """Whether the lines do no work, but open a monitor, an editor or a prompt, which never ends by itself."""
    commands = [command for line in lines for command in commands_in(line)]
    rest = [command for command in commands if not is_idle([command]) and not _PRINTS_OR_SLEEPS.fullmatch(command)]
    return bool(rest) and all(map(_only_shows, rest))


def is_stock_venv(folder: str | Path) -> bool:
    """Whether it is a venv to whose `activate` nobody has added anything."""
    try:
        script = Path(folder, "bin/activate").read_text(errors="replace")
    except OSError:
        return False
    is_stock = all(map(_STOCK_EXPORTS.fullmatch, re.findall(r"(?m)^\s*export (\w+)", script)))
    return is_stock and Path(folder, "pyvenv.cfg").exists() and not re.search(r"(?m)^\s*(source|\.|module|cd) ", script)


def opens_prompt(line: str) -> bool:
    """Whether what is typed after this line goes to a program that it started, and not to the shell."""
    last = [*commands_in(line)][-1:]
    return bool(last and _PROMPT.fullmatch(last[0]) and line.rstrip().endswith(last[0]) and "|" not in operators(line))


def with_input(line: str, typed: list[str]) -> str:
    return "\n".join([f"{line} <<'{_HEREDOC_END}'", *typed, _HEREDOC_END])


def leaves_work_running(line: str) -> bool:
    return "&" in operators(line) and not is_viewer([line])


def definitions(script: str) -> Iterator[str]:
    """Functions that an interactive shell has from ~/.bashrc. Without them the script would use the wrong Python."""
    if re.search(r"(?<![\w/-])conda (de)?activate\b", script) and not re.search(r"conda\.sh|shell\.bash", script):
        yield 'hook=$("${CONDA_EXE:-conda}" shell.bash hook) && eval "$hook" || exit'
    for tool in ("mamba", "micromamba"):
        if re.search(rf"(?<![\w/-]){tool} (de)?activate\b", script) and not re.search(r"mamba\.sh|shell hook", script):
            yield f'hook=$("${{MAMBA_EXE:-{tool}}}" shell hook --shell bash) && eval "$hook" || exit'
    if re.search(r"(?<![\w/-])workon\s", script) and "virtualenvwrapper" not in script:
        yield 'source "${VIRTUALENVWRAPPER_SCRIPT:-virtualenvwrapper.sh}" || exit'


def _is_whole(line: str) -> bool:
    """Whether another line can follow without becoming part of this one."""
    try:
        shlex.split(line, comments=True)
    except ValueError:
        return False
    return not re.search(r"(\\|&&|\|)\s*$", line)


def can_report_pipes(lines: list[str]) -> bool:
    """`pipefail` would change what a line does if it tests the status of a pipeline."""
    return not any(re.search(r"\$\?|\b(if|while|until)\b.*\||\|.*(&&|\|\|)", line) for line in lines)


def bash_script(lines: list[str]) -> str:
    """The lines unchanged, among a few that make the exit status tell what the pane would have shown.

    As in a pane, a line that fails does not keep the next from running, and work in the background goes on.
    """
    found = {operator for line in lines for operator in operators(line)}
    head, body, tail = list(definitions("\n".join(lines))), list[str](), list[str]()
    if found & {"|", "|&"} and can_report_pipes(lines):
        head.append("set -o pipefail")
    can_insert = "<<" not in "".join(lines) and all(map(_is_whole, lines))
    waits = any(_program(command) == "wait" for line in lines for command in commands_in(line))
    for number, line in enumerate(lines, 1):
        body.append(line)
        if can_insert and leaves_work_running(line) and line.rstrip().endswith("&"):
            body.append('background+=" $!"')
            tail = ["for job in $background; do wait $job; done"]
        elif can_insert and number < len(lines) and "&&" in operators(line) and not re.match(r"\s*(\[|test )", line):
            body.append("(exit $?)")  # the trap does not see a failure before &&
    if any(map(leaves_work_running, lines)) and not tail and not waits:
        tail = ["wait"]
    if len(lines) > 1 or tail or found & {";", "\n"}:
        head.append("trap 'failed=$?' ERR")
        tail = [*["(exit $?)"] * bool(tail and "&&" in operators(lines[-1])), *tail, "exit ${failed:-$?}"]
    return "\n".join([*head, *body, *[""] * (bool(tail) and lines[-1].endswith("\\")), *tail])
