"""The dashboard's screens: a list of runs, one run, and one log."""

import asyncio
import re
import threading
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import TypeVar

from rich.cells import cell_len
from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.geometry import Region
from textual.screen import Screen
from textual.widgets import Footer, Input

from rlaunch.cli import listing, subject
from rlaunch.cli.dashboard import panels
from rlaunch.cli.dashboard.charts import Curve, Points
from rlaunch.cli.dashboard.widgets import Choice, Confirm, Keys, Lines, Panel, Prompt, set_title
from rlaunch.cli.listing import Listed
from rlaunch.cli.views import status as status_view
from rlaunch.common.errors import UserError
from rlaunch.common.printable import printable
from rlaunch.launch import processes, shutdown
from rlaunch.queue.sweep import sweep_of
from rlaunch.runs.logs import LogReader
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import ProcessStatus
from rlaunch.runs.transcript import Transcript

REFRESH_SECONDS = 1.0
MAX_BUSY_SHARE = 0.015  # of a core. What is costly to read is read less often
MAX_PAUSE_SECONDS = 15.0
RUNS_AT_ONCE = 150  # so that a long list shows its latest runs before the rest are read
MAX_OVERLAID = 64
MIN_SPLIT_COLUMNS = 64  # a narrower screen has no room for the panels on the right
COLOURS = ("green", "magenta", "cyan", "yellow", "blue", "red", "dark_orange", "purple", "pink1", "grey62")
T = TypeVar("T")


async def in_thread(function: Callable[[], T]) -> T:
    """As `asyncio.to_thread`, but quitting does not wait for a file system or a cluster that hangs."""
    future: Future[T] = Future()

    def call() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(future)


class Page(Screen[None]):
    """Reads files in a thread and shows them, again and again while it is in view.

    A key that opens a prompt has priority, so that what is typed straight after it reaches the prompt.
    """

    app: "Dashboard"
    AUTO_FOCUS = "Lines"

    def __init__(self) -> None:
        super().__init__()
        self._is_due = asyncio.Event()

    async def update(self) -> None:
        raise NotImplementedError

    def update_soon(self) -> None:
        self._is_due.set()

    def on_screen_resume(self) -> None:
        self.update_soon()

    @work
    async def on_mount(self) -> None:
        cost = 0.0
        while True:
            self._is_due.clear()
            began = time.process_time()
            if self.is_current and self.app.is_shown:
                try:
                    await self.update()
                except (UserError, OSError) as error:
                    self.app.say(str(error), is_error=True)
            before, cost = cost, time.process_time() - began  # one slow reading, such as the first, delays nothing
            with suppress(TimeoutError):
                pause = min(max(REFRESH_SECONDS, min(before, cost) / MAX_BUSY_SHARE), MAX_PAUSE_SECONDS)
                await asyncio.wait_for(self._is_due.wait(), pause)

    def action_back(self) -> None:
        if (prompts := self.query(Prompt)) and prompts.first().value:
            prompts.first().action_cancel()
        elif len(self.app.screen_stack) > 2:
            self.app.pop_screen()

    def action_prompt(self) -> None:
        self.query_one(Prompt).open()


class RunsPage(Page):
    """Beneath the list stands the chosen run's curve, or the curves of all listed runs."""

    BINDINGS = [
        Binding("enter", "open", "open", tooltip="open the run"),
        Binding("slash", "prompt", "filter", tooltip="filter by name, state, setting, task or label", priority=True),
        Binding("s", "sweep", "sweep", tooltip="show the run's sweep"),
        Binding("c", "overlay", "curves", tooltip="lay the curves of the listed runs over each other"),
        Binding("d", "down", "stop run", tooltip="save and stop the run"),
        Binding("a", "attach", "attach", tooltip="attach to the run's tmux session"),
        Binding("escape", "back", "back", tooltip="clear the filter, or go back", show=False),
    ]

    def __init__(self, runs: listing.RunList, sweep: str | None = None) -> None:
        super().__init__()
        self._runs, self._sweep, self._overlays = runs, sweep, sweep is not None
        self._all: list[Listed] | None = None
        self._shown: list[Listed] = []
        self._curves: dict[Path, tuple[Listed, Points]] = {}
        self._choice = Choice(id="runs")

    def compose(self) -> ComposeResult:
        yield Panel(id="heading", classes="titled")
        yield self._choice
        yield Panel(id="summary", classes="titled")
        yield Panel(id="return", classes="titled")
        yield Prompt("Filter: words from a name, state, setting, task or label")
        yield Footer(compact=True)

    @property
    def chosen(self) -> Listed | None:
        return self._shown[self._choice.index] if self._shown else None

    def _drawn_runs(self) -> list[Listed]:
        first = max(min(self._choice.index - MAX_OVERLAID // 2, len(self._shown) - MAX_OVERLAID), 0)
        return self._shown[first : first + MAX_OVERLAID] if self._overlays else [it for it in [self.chosen] if it]

    async def update(self) -> None:
        was_whole = not self._runs.unread
        if (listed := await in_thread(partial(self._runs.read, RUNS_AT_ONCE))) != self._all:
            self._all, self._shown = listed, self._shown if was_whole or self._choice.index else []
            self._show_list()
        if self._runs.unread:
            self.update_soon()
        if stale := [it for it in self._drawn_runs() if self._curves.get(it.run.path, [None])[0] != it]:
            fresh = await in_thread(lambda: {it.run.path: (it, panels.read_returns(it.run)) for it in stale})
            self._curves = dict(list(self._curves.items())[-2 * MAX_OVERLAID :]) | fresh
            self._show_chosen()

    def _fits(self, words: list[str], listed: Listed) -> bool:
        status = listed.status
        facts = (status.name, status.state, status.task or status.profile, self._runs.settings.get(status.name, ""))
        text = " ".join([*facts, *status.labels, "live" * (status.state in listing.LIVE_STATES)]).casefold()
        return all(word in text for word in words)

    def _colours(self) -> dict[str, str]:
        """By run. Runs that differ only in their seed share one."""
        palette = cycle(COLOURS)
        by_setting: dict[str, str] = defaultdict(lambda: next(palette))
        settings = {it.status.name: self._runs.settings.get(it.status.name, "") for it in reversed(self._shown)}
        return {name: by_setting[re.sub(r"\bseed=\d+", "", text).strip() or name] for name, text in settings.items()}

    def _show_list(self) -> None:
        before, every, words = self.chosen, self._all or [], self.query_one(Prompt).value.casefold().split()
        self._shown = shown = [it for it in every if self._fits(words, it)]
        colours = self._colours() if self._overlays else {}
        margin = "  " * self._overlays
        table = status_view.RunTable(
            [it.status for it in shown], self._runs.settings, self.size.width - 1 - len(margin)
        )

        def line(index: int) -> Text:
            status = shown[index].status
            mark = Text("● " * bool(colours), colours.get(status.name, ""))
            return Text.assemble(mark, table.line(index), "  ", status_view.remark(status))

        self._choice.show(len(shown), line)
        self._choice.styles.height = max(min(len(shown), self.size.height * 2 // 5), 1)
        # The choice follows its run as the list changes.
        self._choice.choose(next((i for i, it in enumerate(shown) if before and it.run.path == before.run.path), 0))
        heading = self.query_one("#heading", Panel)
        total = len(every) + self._runs.unread
        count = f"{len(shown):,} of {total:,} runs" if len(shown) < total else f"{total:,} run{'s' * (total != 1)}"
        set_title(heading, f"sweep {self._sweep}: {count}" if self._sweep else count)
        empty = Text("No run fits the filter. Esc clears it." if every else status_view.NO_RUNS)
        heading.show(lambda width, height: [Text(margin) + table.heading() if shown else empty])
        self._show_chosen()

    def _show_chosen(self) -> None:
        summary, chart, chosen = self.query_one("#summary", Panel), self.query_one("#return", Panel), self.chosen
        summary.display, chart.display = bool(chosen and not self._overlays), bool(chosen)
        if not chosen:
            return
        draw = partial(panels.summary, chosen.status, self._runs.settings.get(chosen.status.name, ""))
        summary.styles.height = len(draw(self.size.width)) + 1
        summary.show(lambda width, height: draw(width))
        colours, drawn = self._colours() if self._overlays else {}, self._drawn_runs()
        curves = [
            Curve(self._curves[it.run.path][1], colours.get(it.status.name, "green"), 2 if it is chosen else 1)
            for it in sorted(drawn, key=lambda it: it is chosen)
            if it.run.path in self._curves
        ]
        if self._overlays and curves and chosen.run.path in self._curves:
            curves[-1] = curves[-1]._replace(style="bold")
        title = f"return of {len(drawn)} runs, with {chosen.status.name} in bold" if self._overlays else "return"
        set_title(chart, title)
        chart.show(partial(panels.returns, curves))

    def on_choice_moved(self) -> None:
        self._show_chosen()
        self.update_soon()

    def on_input_changed(self) -> None:
        self._show_list()
        self.update_soon()

    def on_resize(self) -> None:
        if self._all is not None:
            self._show_list()

    def action_overlay(self) -> None:
        self._overlays = not self._overlays
        self.on_input_changed()

    def action_open(self) -> None:
        if self.chosen:
            self.app.push_screen(RunPage(self.chosen.run, self._runs.settings.get(self.chosen.status.name, "")))

    def action_sweep(self) -> None:
        if not self.chosen or self._sweep:
            return
        name = self.chosen.status.state != listing.DAMAGED and sweep_of(self.chosen.run)
        if name and (found := subject.find_sweep(name)):
            self.app.push_screen(RunsPage(listing.RunList(found.runs), name))
        else:
            self.app.say(f"{self.chosen.status.name} is in no sweep. c lays the listed runs' curves over each other.")

    def action_down(self) -> None:
        if self.chosen:
            self.app.stop_run(self.chosen)

    def action_attach(self) -> None:
        if self.chosen:
            self.app.exit(self.chosen.run)


class RunPage(Page):
    BINDINGS = [
        Binding("l", "open", "log", tooltip="open the chosen process's log"),
        Binding("enter", "open(True)", "log", tooltip="open the chosen process's log", show=False),
        Binding("slash", "search", "search", tooltip="search that log", show=False, priority=True),
        Binding("r", "restart", "restart", tooltip="restart the process with today's code, or start it"),
        Binding("x", "stop", "stop", tooltip="stop the process, while the run goes on"),
        Binding("d", "down", "stop run", tooltip="save and stop the run"),
        Binding("a", "attach", "attach", tooltip="attach to the run's tmux session"),
        Binding("escape", "back", "back", tooltip="go back to the list"),
    ]

    def __init__(self, run: RunDir, settings: str) -> None:
        super().__init__()
        self._run, self._settings = run, settings
        self._details: panels.Details | None = None
        self._process: str | None = None  # until the user chooses, the one that most needs attention
        self._choice = Choice(id="processes", classes="titled")

    def compose(self) -> ComposeResult:
        yield Panel(id="summary")
        with Horizontal(id="curves"):
            yield Panel(id="return", classes="titled")
            yield Panel("losses", id="losses", classes="titled side")
        with Horizontal(id="work"):
            yield self._choice
            yield Panel(id="load", classes="titled side")
        yield Panel(id="output", classes="titled")
        yield Footer(compact=True)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "back":
            return len(self.app.screen_stack) > 2
        is_enter = action == "open" and parameters  # tmux types one whenever a client attaches
        return not (self.app.is_in_pane and (is_enter or action == "attach"))

    @property
    def chosen(self) -> ProcessStatus | None:
        listed = self._details.status.processes if self._details else []
        return listed[self._choice.index] if listed else None

    async def update(self) -> None:
        process = self._process
        details = await in_thread(partial(panels.read_details, self._run, process, self._details))
        if process == self._process:
            before, self._details = self._details, details
            if details != before:
                self.show()

    def show(self) -> None:
        if not (details := self._details):
            return
        status, (width, height) = details.status, self.size
        summary, chart, losses, load, output = self.query(Panel)
        draw = partial(panels.summary, status, self._settings)
        summary.styles.height = len(draw(width))
        summary.show(lambda width, height: draw(width))

        has_curves = bool(details.returns or details.scalars or status.time_split) and height >= 14
        self.query_one("#curves").display = has_curves
        losses.display = bool(details.scalars) and width >= MIN_SPLIT_COLUMNS
        set_title(chart, " · ".join(filter(None, ("return", panels.best(details.returns)))))
        chart.show(partial(panels.returns, [Curve(details.returns, "green", 2)]))
        losses.show(partial(panels.losses, details.scalars))

        load.display = bool(details.shares) and width >= MIN_SPLIT_COLUMNS
        set_title(load, "time" if status.time_split else "load")
        load.show(partial(panels.load, details))
        wanted = max(len(status.processes), load.display * (len(details.shares) + len(details.gpus)))
        self.query_one("#work").styles.height = min(wanted, max(height // (5 if has_curves else 3), 3)) + 1
        rows = panels.processes(details, width * 2 // 3 if load.display else width)
        self._choice.show(len(rows), rows.__getitem__)
        set_title(self._choice, f"{len(rows)} processes" if len(rows) > 1 else "process")
        names = [process.name for process in status.processes]
        self._choice.choose(names.index(details.output_of) if details.output_of in names else 0)

        output.display = not (self.app.is_among_panes and has_curves)  # the panes beside it hold the output
        set_title(output, f"output of {details.output_of or status.name}")
        output.show(lambda width, height: panels.output(details, height))

    def on_resize(self) -> None:
        self.show()

    def on_choice_moved(self) -> None:
        self._process = self.chosen.name if self.chosen else None
        self.update_soon()

    def action_open(self, by_enter: bool = False) -> None:
        if self.chosen:
            self.app.push_screen(LogPage(self._run, self.chosen.name))

    async def action_search(self) -> None:
        if self.chosen:
            await self.app.push_screen(page := LogPage(self._run, self.chosen.name))
            page.action_prompt()

    def action_restart(self) -> None:
        if process := self.chosen:
            question = f"Restart {process.name}?" if process.pid else None
            self.app.act(question, f"Restarting {process.name}", partial(processes.restart, self._run, [process.name]))

    def action_stop(self) -> None:
        if process := self.chosen:
            question = f"Stop {process.name}?"
            self.app.act(question, f"Stopping {process.name}", partial(processes.stop, self._run, [process.name]))

    def action_down(self) -> None:
        if self._details:
            self.app.stop_run(Listed(self._run, self._details.status))

    def action_attach(self) -> None:
        self.app.exit(self._run)


class LogPage(Page):
    """It follows the log while its end is in view."""

    BINDINGS = [
        Binding("slash", "prompt", "search", tooltip="search, from the end upwards", priority=True),
        Binding("n", "find(-1)", "earlier", tooltip="go to the match before"),
        Binding("N", "find(1)", "later", tooltip="go to the match after"),
        Binding("escape", "back", "back", tooltip="clear the search, or go back"),
    ]
    MAX_LINES = 500_000

    def __init__(self, run: RunDir, process: str) -> None:
        super().__init__()
        self._title = f"{run.name} {process}"
        self._reader, self._transcript = LogReader(run.log(process)), Transcript()
        self._lines: list[str] = []
        self._settled = self._width = 0
        self._pattern: re.Pattern[str] | None = None
        self._matches: list[int] = []
        self._found: int | None = None  # the line of the current match
        self._view = Lines(id="log", classes="titled")

    def compose(self) -> ComposeResult:
        yield self._view
        yield Prompt("Search")
        yield Footer(compact=True)

    def _read(self) -> tuple[list[str], list[str], int]:
        self._transcript.feed(fresh := self._reader.read())
        settled, unsettled = self._transcript.take_settled(is_quiet=not fresh), self._transcript.unsettled()
        settled, unsettled = ([line.expandtabs() for line in lines] for lines in (settled, unsettled))
        return settled, unsettled, cell_len(max(settled + unsettled, key=len, default=""))

    async def update(self) -> None:
        settled, unsettled, width = await in_thread(self._read)
        if not settled and unsettled == self._lines[self._settled :] and self._view.border_title:
            return
        follows, changed = self._view.is_vertical_scroll_end and self._found is None, self._settled
        self._lines[changed:] = settled + unsettled
        self._settled, self._width = changed + len(settled), max(self._width, width)
        if follows and (excess := self._settled - self.MAX_LINES) > 0:
            excess += self.MAX_LINES // 10
            del self._lines[:excess]
            self._settled, changed = self._settled - excess, 0
        self._search(changed)
        if follows and self._matches:  # the search was typed before the log had been read
            self.action_find(-1)
        elif follows:
            self._view.scroll_end(animate=False, x_axis=False)

    def _search(self, start: int) -> None:
        del self._matches[bisect_left(self._matches, start) :]
        if pattern := self._pattern:
            self._matches += [index for index in range(start, len(self._lines)) if pattern.search(self._lines[index])]
        self._show()

    def _line(self, index: int) -> Text:
        line = Text(self._lines[index])
        if self._pattern:
            line.highlight_regex(self._pattern, "bold reverse yellow" if index == self._found else "reverse")
        return line

    def _show(self) -> None:
        count, title = len(self._matches), f"{self._title} · {len(self._lines):,} lines"
        if self._pattern:
            position = bisect_right(self._matches, -1 if self._found is None else self._found)
            title += f" · match {position:,} of {count:,}" if count else " · no match"
        set_title(self._view, title)
        self._view.show(len(self._lines), self._line, self._width)

    def on_input_changed(self, event: Input.Changed) -> None:
        flags = re.IGNORECASE if event.value == event.value.lower() else re.NOFLAG
        self._pattern, self._found = re.compile(re.escape(event.value), flags) if event.value else None, None
        self._search(0)
        self.action_find(-1)

    def action_find(self, direction: int) -> None:
        if not (self._matches and self._pattern):
            return
        position = bisect_left(self._matches, len(self._lines) if self._found is None else self._found)
        self._found = self._matches[(position + direction) % len(self._matches)]
        if match := self._pattern.search(line := self._lines[self._found]):
            context = self._view.size.height // 2
            place = Region(cell_len(line[: match.start()]), self._found - context, cell_len(match[0]) + 1, 2 * context)
            self._view.scroll_to(x=0, animate=False, immediate=True)
            self._view.scroll_to_region(place, animate=False, immediate=True)
        self._show()


class Dashboard(App[RunDir]):
    """It ends with the run that the user wants to attach to, if there is one."""

    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    BINDINGS = [
        Binding("question_mark", "keys", "keys", tooltip="list the keys"),
        Binding("q,ctrl+c", "quit", "quit", tooltip="quit, and leave the runs going"),
    ]
    CSS = """
    Screen { overflow: hidden; }
    .titled { border-top: solid ansi_bright_black; border-title-color: ansi_cyan; border-title-style: bold; }
    .side { width: 34%; min-width: 30; max-width: 60; margin-left: 1; }
    Panel, Lines { width: 1fr; height: 1fr; }
    Lines { overflow: auto; scrollbar-size: 1 1; scrollbar-color: ansi_bright_black; }
    #heading { height: 2; }
    #summary, #work { height: 1; }
    #curves { height: 5fr; }
    #output { height: 2fr; }
    Footer FooterKey.-compact { margin-right: 2; }
    Prompt, Prompt:focus { color: ansi_yellow; }
    ModalScreen { align: center middle; }
    ModalScreen > * { width: auto; height: auto; max-width: 100%; max-height: 100%; }
    ModalScreen > * { border: round ansi_cyan; padding: 0 1; }
    Keys Static { width: auto; }
    """
    is_in_pane = is_among_panes = False
    is_shown = True  # false while another window of tmux is in front

    def __init__(self, found: subject.Subject | None) -> None:
        """`found` is a run or a sweep, or None for all runs."""
        super().__init__()
        self.theme, self.animation_level = "ansi-dark", "none"
        runs = listing.RunList(found.runs if found else None)
        self._first: Page = RunsPage(runs, found and found.sweep)
        if found and not found.sweep:
            (only,) = runs.read()
            self._first = RunPage(only.run, runs.settings.get(only.status.name, ""))

    def on_mount(self) -> None:
        self.push_screen(self._first)

    def say(self, message: str, is_error: bool = False) -> None:
        self.notify(printable(message), severity="error" if is_error else "information", markup=False)

    @work
    async def act(self, question: str | None, doing: str, action: Callable[[], object]) -> None:
        page = self.screen
        if question and not await self.push_screen_wait(Confirm(question)):
            return
        try:
            await in_thread(action)
            self.say(doing)
        except (UserError, OSError) as error:
            self.say(str(error), is_error=True)
        if isinstance(page, Page):
            page.update_soon()

    def stop_run(self, listed: Listed) -> None:
        run, status = listed
        if status.state not in listing.LIVE_STATES:
            return self.say(f"{status.name} is not live.")
        # A run that is under way has a keeper to do the rest. One that waits for its start has none.
        stop = shutdown.ask_to_stop if status.state in ("running", "stalled") else shutdown.stop_run
        action = partial(stop, run, "it was stopped from the dashboard")
        self.act(f"Save and stop the run {status.name}?", f"Stopping {status.name}", action)

    def action_keys(self) -> None:
        keys: dict[str, list[str]] = defaultdict(list)
        for _, binding, _, _ in self.screen.active_bindings.values():
            if binding.tooltip[:1].islower():  # Textual's own begin with a capital
                keys[binding.tooltip].append(self.get_key_display(binding))
        self.push_screen(Keys({", ".join(names): does for does, names in keys.items()}))
