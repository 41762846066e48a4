"""Which processes stand beside the dashboard, and moving their panes there and back."""

from typing import NamedTuple

from rlaunch.launch.executors.tmux_server import OVERVIEW, TmuxPane, TmuxServer, by_name
from rlaunch.runs.rundir import RunDir

# A pane's rows include its title.
MIN_DASHBOARD_COLUMNS, MIN_DASHBOARD_ROWS = 68, 16
MIN_PANE_COLUMNS, MIN_PANE_ROWS = 50, 6
MIN_FULL_SCREEN_ROWS = 12
SIDE_SHARE = 0.42  # of the width, or of the height where the panes go beneath


class Candidate(NamedTuple):
    name: str
    full_screen: bool = False

    @property
    def min_rows(self) -> int:
        return MIN_FULL_SCREEN_ROWS if self.full_screen else MIN_PANE_ROWS


class Layout(NamedTuple):
    """One stack of panes: to the right of the dashboard if it has `columns`, or else beneath it."""

    columns: int | None
    rows: dict[str, int]


def candidates(run: RunDir) -> list[Candidate]:
    """Most wanted first: the server and one worker, then the likes of htop, then the other workers."""
    needed: list[Candidate] = []
    screens: list[Candidate] = []
    for member in sorted(run.manifest().members, key=lambda member: not member.main):
        if not member.optional:
            needed.append(Candidate(member.name))
        elif (spec := run.spec(member.name).read()) and spec.full_screen:
            screens.insert(0, Candidate(member.name, full_screen=True))  # `watch` was asked for, and htop was not
    return [*needed[:2], *screens, *needed[2:]]


def plan_layout(width: int, height: int, wanted: list[Candidate]) -> Layout:
    is_wide = width > MIN_DASHBOARD_COLUMNS + MIN_PANE_COLUMNS
    room = height if is_wide else min(height - MIN_DASHBOARD_ROWS, round(height * SIDE_SHARE))
    chosen: list[Candidate] = []
    left = room if width >= MIN_PANE_COLUMNS else 0
    for candidate in wanted:
        if candidate.min_rows <= left:
            chosen.append(candidate)
            left -= candidate.min_rows
    chosen.sort(key=lambda candidate: candidate.full_screen)
    rows = {candidate.name: candidate.min_rows + left // len(chosen) for candidate in chosen}
    if chosen:
        rows[chosen[-1].name] += left % len(chosen)
    return Layout(max(MIN_PANE_COLUMNS, round(width * SIDE_SHARE)) if is_wide else None, rows)


class Window(NamedTuple):
    """The dashboard's window."""

    clients: int
    is_current: int
    is_zoomed: int
    dashboard_has_focus: int
    width: int
    height: int

    @property
    def shows_dashboard(self) -> bool:
        return bool(self.clients and self.is_current and (self.dashboard_has_focus or not self.is_zoomed))


class Arranger:
    """Runs in the dashboard's pane, so nothing is arranged until someone attaches."""

    def __init__(self, run: RunDir, server: TmuxServer, dashboard: str) -> None:
        self._run, self._server, self._dashboard = run, server, dashboard
        self._arranged: object = None

    def window(self) -> Window:
        fields = "#{session_attached} #{window_active} #{window_zoomed_flag} #{pane_active}"
        fields += " #{window_width} #{window_height}"
        return Window(*map(int, self._server.call([["display", "-p", "-t", self._dashboard, fields]])[0].split()))

    def _beside(self, panes: list[TmuxPane]) -> list[TmuxPane]:
        window = next(pane.window for pane in panes if pane.id == self._dashboard)
        return [pane for pane in panes if pane.window == window and pane.name not in (None, OVERVIEW)]

    def release(self) -> None:
        """Back to a window each, so that programs get their full width while nobody looks."""
        order = [OVERVIEW, *(member.name for member in self._run.manifest().members)]
        self._server.separate((str(pane.name) for pane in self._beside(self._server.panes())), order)
        self._server.attempt(["set", "-w", "-t", self._dashboard, "pane-border-status", "off"])

    def _join(self, layout: Layout, panes: list[TmuxPane], dashboard: TmuxPane) -> None:
        titles = "".join(f"#{{?#{{==:#{{pane_pid}},{pane.pid}}},{pane.name},}}" for pane in (dashboard, *panes))
        hint = f"#{{?#{{==:#{{pane_pid}},{dashboard.pid}}},#{{?pane_active,(q: detach) ,}},}}"
        border = f" #{{?pane_active,,#[fg=default]}}#[bold]{titles}#[nobold] {hint}"
        commands = [["set", "-w", "-t", self._dashboard, "pane-border-format", border]]
        above, rows = self._dashboard, sum(layout.rows.values())
        for pane in panes:
            split = ["-h", "-l", str(layout.columns)] if layout.columns and pane is panes[0] else ["-l", str(rows - 1)]
            commands.append(["join-pane", "-d", *split, "-s", pane.id, "-t", above])
            above, rows = pane.id, rows - layout.rows[str(pane.name)]
        self._server.attempt(*commands, ["set", "-w", "-t", self._dashboard, "pane-border-status", "top"])

    def arrange(self, window: Window) -> bool:
        """Whether any pane stands beside the dashboard. Sizes that the user dragged last until something changes."""
        if window.is_zoomed:
            return False
        panes = self._server.panes()
        named, beside = by_name(panes), self._beside(panes)
        layout = plan_layout(window.width, window.height, [it for it in candidates(self._run) if it.name in named])
        wanted = [named[name] for name in layout.rows]
        goal = (window.width, window.height, [pane.id for pane in wanted])
        # `attach RUN PROCESS` may have taken a pane away just now, to show it whole.
        if (goal, {pane.id for pane in beside}) != self._arranged and self.window().shows_dashboard:
            focus = {pane.id for pane in beside if pane.is_active} & {pane.id for pane in wanted}
            self.release()
            if wanted:
                self._join(layout, wanted, named[OVERVIEW])
            self._server.attempt(["select-pane", "-t", focus.pop() if focus else self._dashboard])
            beside = self._beside(self._server.panes())
            self._arranged = (goal, {pane.id for pane in beside})
        return bool(beside)
