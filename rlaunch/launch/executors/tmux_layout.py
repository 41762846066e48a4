"""Which processes stand beside the dashboard, and moving their panes there and back."""

import os
from contextlib import suppress
from typing import NamedTuple

from libtmux import Pane
from libtmux.exc import LibTmuxException

from rlaunch.config.stored import stored_profile
from rlaunch.launch.executors.tmux import OVERVIEW, PANE_MARK, connect, name_of, own_panes, separate, tmux_errors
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


class Overview:
    """The dashboard's side of the session. It is made in that pane, so nothing is arranged until someone attaches."""

    def __init__(self, run: RunDir) -> None:
        self._run, self._profile, self._id = run, stored_profile(run), os.environ["TMUX_PANE"]
        self._server = connect(os.environ["TMUX"].rsplit(",", 2)[0])
        self._arranged: object = None
        self._q_detaches = False
        self.is_shown = True  # false while another window or a zoomed pane is in front

    def _ask(self, *fields: str) -> list[int]:
        """Cheaper than listing the panes, which a run may have a thousand of."""
        answer = self._server.cmd("display-message", "-p", " ".join(f"#{{{it}}}" for it in fields), target=self._id)
        if answer.stderr:
            raise LibTmuxException(answer.stderr)
        return [int(word) for word in answer.stdout[0].split()]

    def _beside(self, panes: dict[str, Pane]) -> dict[str, Pane]:
        window = panes[OVERVIEW].window_id
        return {name: pane for name, pane in panes.items() if pane.window_id == window and name != OVERVIEW}

    def _bind_q(self, is_wanted: bool) -> None:
        """In the processes' panes. The dashboard reads its own keys, and so does a pane that the user opened."""
        if is_wanted and not self._q_detaches:
            is_process = f"#{{&&:#{{m:*{PANE_MARK}=*,#{{pane_start_command}}}},#{{!=:#{{pane_id}},{self._id}}}}}"
            self._server.bind_key("q", f"if-shell -F '{is_process}' detach-client 'send-keys q'", key_table="root")
        elif self._q_detaches and not is_wanted:
            self._server.unbind_key("q", key_table="root", quiet=True)
        self._q_detaches = is_wanted

    def _release(self) -> None:
        panes = own_panes(self._server)
        separate(self._run, self._server, list(self._beside(panes)))
        panes[OVERVIEW].window.set_option("pane-border-status", "off")

    def _join(self, layout: Layout, panes: list[Pane], dashboard: Pane) -> None:
        titles = "".join(f"#{{?#{{==:#{{pane_pid}},{it.pane_pid}}},{name_of(it)},}}" for it in (dashboard, *panes))
        hint = f"#{{?#{{==:#{{pane_pid}},{dashboard.pane_pid}}},#{{?pane_active,(q: detach) ,}},}}"
        window, above, rows = dashboard.window, dashboard, sum(layout.rows.values())
        window.set_option("pane-border-format", f" #{{?pane_active,,#[fg=default]}}#[bold]{titles}#[nobold] {hint}")
        for pane in panes:
            is_at_side = bool(layout.columns) and pane is panes[0]
            pane.join(above, vertical=not is_at_side, size=layout.columns if is_at_side else rows - 1)
            above, rows = pane, rows - layout.rows[str(name_of(pane))]
        window.set_option("pane-border-status", "top")

    def _arrange(self, width: int, height: int) -> bool:
        """Sizes that the user dragged last until something changes."""
        panes = own_panes(self._server)
        beside = self._beside(panes)
        layout = plan_layout(width, height, [it for it in candidates(self._run) if it.name in panes])
        wanted = [panes[name] for name in layout.rows]
        goal = (width, height, [pane.pane_id for pane in wanted])
        # `attach RUN PROCESS` may have taken a pane away just now, to show it whole.
        if (goal, set(beside)) != self._arranged and self._ask("window_active") == [1]:
            focus = next((it for it in wanted if name_of(it) in beside and it.pane_active == "1"), panes[OVERVIEW])
            with suppress(LibTmuxException):  # a pane was closed meanwhile, and the next tick tries again
                self._release()
                if wanted:
                    self._join(layout, wanted, panes[OVERVIEW])
                focus.select()
                self._arranged, beside = (goal, set(layout.rows)), self._beside(own_panes(self._server))
        return bool(beside)

    def tick(self) -> bool | None:
        """Call it every second or so. None once no client is left, or else whether panes stand beside the dashboard."""
        with tmux_errors():
            fields = "session_attached window_active window_zoomed_flag pane_active window_width window_height"
            clients, is_current, is_zoomed, has_focus, width, height = self._ask(*fields.split())
            if not clients:
                return None
            # A script or a debugger may want a q. Among built-in programs it would only end htop.
            is_debugging = any(record.state == "debugging" for record in self._run.records().values())
            self._bind_q(self._profile.built_in and not is_debugging)
            self.is_shown = bool(is_current and (has_focus or not is_zoomed))
            may_arrange = self._profile.layout == "panes" and is_current and not is_zoomed
            return bool(may_arrange) and self._arrange(width, height)

    def detach(self) -> None:
        with suppress(LibTmuxException):
            self._server.detach_client()

    def close(self) -> None:
        """Back to a window each, so that programs get their full width while nobody watches."""
        with tmux_errors():
            self._bind_q(False)
            self._release()
