"""What following a script has found: the programs that it would start, and each line that is left out."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from rlaunch.config.formats.script import bash, tmux
from rlaunch.config.formats.script.bash import Command

# Why a line is left out. Those for which it hardly matters are named together, by their numbers.
PRINTS, ARRANGES, SETS_UP_SHELL = "only print", "only arrange or show tmux's windows", "only set up a shell"
STOPS = "`rlaunch down` stops a run, and touches no other process"
DELETES = "a profile starts again at each resume, so it must not delete"


class Line(NamedTuple):
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


@dataclass(eq=False)
class Job:
    """Pipelines that are joined by `&&`, or else a `script` that only a shell can follow."""

    line: Line
    pipelines: list[list[Command]]
    script: str | None
    prelude: tuple[str, ...]  # lines that a shell must run before it
    cwd: str
    environ: dict[str, str | None]
    python: str | None
    needs: frozenset["Job"]  # these must have ended
    clock: float  # the seconds that the script has slept before it
    place: tmux.Place | None
    is_viewer: bool
    is_strict: bool  # the script would not go on after its failure
    restarts: bool = False
    typed_in: list[str] = field(default_factory=list)  # at its prompt

    @property
    def argv(self) -> list[str]:
        return self.pipelines[0][0].argv if self.pipelines else []


def _spans(numbers: set[int]) -> str:
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    ends = sorted(number for number in numbers if number + 1 not in numbers)
    return ", ".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))


@dataclass
class Findings:
    """All the shells of one script share it."""

    overrides: dict[str, str]  # values that variables get in place of the script's
    steps_left: int
    line: Line = field(default=Line("", 0, ""))  # the one that is being followed
    jobs: list[Job] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)  # that it makes
    main: frozenset[Job] = frozenset()  # it waits for these, and then kills the others
    sleeps: list[tuple[Line, float]] = field(default_factory=list)  # each with the clock at its end
    assigned: dict[str, list[str]] = field(default_factory=dict)
    inherited: set[str] = field(default_factory=set)
    printed: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    reached: dict[str, set[int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    minor: dict[Line, str] = field(default_factory=dict)
    strangers: dict[str, tmux.Place] = field(default_factory=dict)  # by target, the panes that it uses and never opens

    def tell(self, note: str, line: Line | None = None) -> None:
        self.notes.append(f"{line or self.line}: {note}")

    def leave_out(self, why: str, text: str | None = None) -> int:
        """Returns the status of a command that went well."""
        if why in (PRINTS, ARRANGES, SETS_UP_SHELL):
            self.minor.setdefault(self.line, why)
        else:
            self.tell(f"`{text or self.line.text}` is left out: {why}.")
        return 0

    def _unreached(self, file: str) -> set[int]:
        nodes = bash.walk(bash.parse(self.sources[file]))
        commands = sorted({node.start_point.row + 1 for node in nodes if node.type in bash.SIMPLE})
        skipped = set(commands) - self.reached.get(file, set())
        return skipped.union(*(range(a, b) for a, b in pairwise(commands) if a in skipped and b in skipped))

    def report(self) -> Iterator[str]:
        yield from sorted(self.notes, key=lambda note: int((re.match(r"\S+:(\d+): ", note) or "00")[1]))
        if self.inherited:
            yield f"These have the values that they have in your shell now: {', '.join(sorted(self.inherited))}."
        minor, used = defaultdict(set), {str(job.line) for job in self.jobs}
        for line in (line for line in self.minor if str(line) not in used):
            minor[line.file, self.minor[line]].add(line.number)
        minor.update({(file, "would not run this time"): self._unreached(file) for file in self.sources})
        for (file, why), numbers in sorted(minor.items()):
            if numbers:
                yield f"{file}: these lines {why}, and are left out: {_spans(numbers)}."
