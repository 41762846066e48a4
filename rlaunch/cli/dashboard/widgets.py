"""The dashboard's widgets. They draw only the lines that are in view, so a long list or log costs no more."""

from collections.abc import Callable, Sequence
from typing import Any

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.geometry import Region, Size
from textual.message import Message
from textual.screen import ModalScreen
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Input, Static

from rlaunch.cli.output import fitted
from rlaunch.common.printable import printable


def set_title(widget: Widget, title: str) -> None:
    widget.border_title = Text(f" {printable(title)} " if title else "")


def _strip(widget: Widget, line: Text, left: int = 0) -> Strip:
    right = left + widget.scrollable_content_region.width
    line = fitted(line, max(right, line.cell_len) if left else right)
    return Strip(line.render(widget.app.console)).crop(left, right).apply_style(widget.rich_style)


class Panel(Widget):
    """Shows what a function draws for its width and height."""

    def __init__(self, title: str = "", **options: Any) -> None:
        super().__init__(**options)
        set_title(self, title)
        self._draw: Callable[[int, int], Sequence[Text]] = lambda width, height: []
        self._drawn: tuple[Size, Sequence[Text]] = (Size(), [])

    def show(self, draw: Callable[[int, int], Sequence[Text]]) -> None:
        before, self._draw, self._drawn = self._drawn, draw, (Size(), [])
        if (self.size, self.lines) != before:
            self.refresh()

    @property
    def lines(self) -> Sequence[Text]:
        if self._drawn[0] != self.size:
            self._drawn = (self.size, self._draw(*self.size) if self.size.area else [])
        return self._drawn[1]

    def render_line(self, y: int) -> Strip:
        return _strip(self, self.lines[y] if y < len(self.lines) else Text())


class Lines(ScrollView, can_focus=True):
    """Any number of lines, which a function gives by their index."""

    BINDINGS = [
        Binding("up,k", "scroll_up", tooltip="scroll up", show=False),
        Binding("down,j", "scroll_down", tooltip="scroll down", show=False),
        Binding("pageup", "page_up", tooltip="go up a page", show=False),
        Binding("pagedown,space", "page_down", tooltip="go down a page", show=False),
        Binding("home,g", "scroll_home", tooltip="go to the start", show=False),
        Binding("end,G", "scroll_end", tooltip="go to the end", show=False),
    ]

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._line: Callable[[int], Text] = lambda index: Text()

    def show(self, count: int, line: Callable[[int], Text], width: int = 0) -> None:
        self._line, self.virtual_size = line, Size(width, count)
        self.refresh()

    def line_at(self, index: int) -> Text:
        return self._line(index) if index < self.virtual_size.height else Text()

    def render_line(self, y: int) -> Strip:
        return _strip(self, self.line_at(self.scroll_offset.y + y), self.scroll_offset.x)


class Choice(Lines):
    """Lines of which one is chosen."""

    BINDINGS = [
        Binding("up,k", "move(-1)", tooltip="choose the one above", show=False),
        Binding("down,j", "move(1)", tooltip="choose the one below", show=False),
        Binding("pageup", "page(-1)", tooltip="go up a page", show=False),
        Binding("pagedown,space", "page(1)", tooltip="go down a page", show=False),
        Binding("home,g", "move(-1000000000)", tooltip="choose the first", show=False),
        Binding("end,G", "move(1000000000)", tooltip="choose the last", show=False),
    ]
    index = 0

    class Moved(Message):
        pass

    def choose(self, index: int) -> None:
        index = max(min(index, self.virtual_size.height - 1), 0)
        if index != self.index:
            self.index = index
            self.refresh()
            self.call_after_refresh(self.on_resize)

    def on_resize(self) -> None:
        self.scroll_to_region(Region(0, self.index, 1, 1), animate=False, force=True, immediate=True)

    def action_move(self, offset: int) -> None:
        self.choose(self.index + offset)
        self.post_message(self.Moved())

    def action_page(self, direction: int) -> None:
        self.action_move(direction * self.size.height)

    async def on_click(self, event: events.Click) -> None:
        if offset := event.get_content_offset(self):
            self.action_move(self.scroll_offset.y + offset.y - self.index)
            if event.chain == 2:
                await self.screen.run_action("open")

    def line_at(self, index: int) -> Text:
        line = super().line_at(index)
        if index == self.index < self.virtual_size.height:
            return Text.assemble((fitted(line, self.scrollable_content_region.width).plain, "reverse"))
        return line


class Prompt(Input):
    """A line for a filter or a search, which takes room only while it has the focus or holds text."""

    BINDINGS = [Binding("enter", "leave", "done", priority=True), Binding("escape", "cancel", "clear", priority=True)]

    def __init__(self, placeholder: str) -> None:
        super().__init__(placeholder=placeholder, compact=True, select_on_focus=False)
        self.display, self.cursor_blink = False, False

    def open(self) -> None:
        self.display = True
        self.screen.set_focus(self)

    def action_leave(self) -> None:
        self.screen.set_focus(self.screen.query_one(Lines))
        self._show_if_used()

    def _show_if_used(self) -> None:
        self.display = bool(self.value) or self.screen.focused is self

    def on_input_changed(self) -> None:
        self._show_if_used()

    def action_cancel(self) -> None:
        self.value = ""
        self.action_leave()


class Confirm(ModalScreen[bool]):
    """Only `y` agrees, so that a stray Enter ends nothing."""

    BINDINGS = [Binding("y", "dismiss(True)"), Binding("n,escape,q", "dismiss(False)")]

    def __init__(self, question: str) -> None:
        super().__init__()
        self._question = question

    def compose(self) -> ComposeResult:
        question = fitted(Text(self._question, "bold"), Text(self._question).cell_len)
        yield Static(Text.assemble(question, "\n\n", ("y", "bold cyan"), " yes   ", ("n", "bold cyan"), " no"))


class Keys(ModalScreen[None]):
    BINDINGS = [Binding("escape,q,question_mark,enter", "dismiss")]

    def __init__(self, keys: dict[str, str]) -> None:
        super().__init__()
        self._keys = keys

    def compose(self) -> ComposeResult:
        width = max(map(len, self._keys))
        rows = (Text.assemble((f"{key:{width}}  ", "bold cyan"), does) for key, does in self._keys.items())
        with VerticalScroll() as box:
            box.border_title = "keys"
            yield Static(Text("\n").join(rows))
