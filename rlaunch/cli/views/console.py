"""The rich console behind `output.console`, apart so that rich is imported only when it is needed."""

from collections.abc import Iterable
from typing import IO, Any

from rich.console import Console
from rich.segment import Segment

from rlaunch.common.printable import printable


class PrintableConsole(Console):
    """Sends its own colours and cursor moves, and no control character from the text that it is given."""

    @property
    def file(self) -> IO[str]:
        file = super().file
        return getattr(file, "unfiltered", file)

    @file.setter
    def file(self, new_file: IO[str]) -> None:
        self._file = new_file

    def render(self, *arguments: Any, **keywords: Any) -> Iterable[Segment]:
        for segment in super().render(*arguments, **keywords):
            is_safe = segment.control or segment.text.isprintable()
            yield segment if is_safe else Segment(printable(segment.text), segment.style)
