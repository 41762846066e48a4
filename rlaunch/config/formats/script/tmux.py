"""A tmux server on paper: which pane each command of a script would reach."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

# A command's short name, and its flags that take a value.
_COMMANDS = {
    "new-session": ("new", "ceFfnstxy"), "new-window": ("neww", "ceFnt"), "split-window": ("splitw", "ceFlpt"),
    "send-keys": ("send", "Nt"), "select-pane": ("selectp", "PTt"), "select-window": ("selectw", "t"),
    "select-layout": ("selectl", "t"), "rename-window": ("renamew", "t"), "rename-session": ("rename", "t"),
    "has-session": ("has", "t"), "list-sessions": ("ls", "Ff"), "list-windows": ("lsw", "Fft"),
    "list-panes": ("lsp", "Fft"), "display-message": ("display", "cdFt"), "set-environment": ("setenv", "t"),
    "set-option": ("set", "t"), "set-window-option": ("setw", "t"), "respawn-pane": ("respawnp", "cet"),
    "respawn-window": ("respawnw", "cet"), "kill-session": ("", "t"), "kill-server": ("", ""),
    "kill-window": ("killw", "t"), "kill-pane": ("killp", "t"), "next-window": ("next", "t"),
    "previous-window": ("prev", "t"), "last-pane": ("lastp", "t"), "attach-session": ("attach", "cft"),
    "run-shell": ("run", "t"), "if-shell": ("if", "t"), "source-file": ("source", ""), "pipe-pane": ("pipep", "t"),
    "paste-buffer": ("pasteb", "bt"), "wait-for": ("wait", ""),
}  # fmt: skip
_KEYS = {"enter": "\n", "c-m": "\n", "^m": "\n", "c-j": "\n", "kpenter": "\n", "space": " ", "tab": " "}
_OTHER_KEY = re.compile(r"(?i)([cms]-)+\w|\^.|escape|bspace|up|down|left|right|f\d\d?")
_SIDES = {"left": (0, 1), "top": (1, 1), "right": (2, -1), "bottom": (3, -1)}


class Call(NamedTuple):
    """One command, under its full name."""

    name: str
    flags: dict[str, list[str]]
    words: list[str]

    def get(self, flag: str) -> str:
        return self.flags.get(flag, [""])[-1]

    @property
    def environ(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self.flags.get("e", ()) if "=" in pair)

    def typed(self) -> tuple[str, str]:
        """What `send-keys` types, and the names of the keys that type nothing."""
        keys = [] if "l" in self.flags else self.words
        others = [key for key in keys if key.lower() not in _KEYS and _OTHER_KEY.fullmatch(key)]
        texts = [_KEYS.get(key.lower(), key) for key in keys if key not in others] if keys else self.words
        return "".join(texts).replace("\r", "\n"), " ".join(others)


def _options(words: list[str], with_value: str) -> tuple[dict[str, list[str]], list[str]]:
    flags: dict[str, list[str]] = {}
    while words and re.match("-.", words[0]) and (letters := words.pop(0)[1:]) != "-":
        for index, letter in enumerate(letters):
            if letter in with_value:
                flags.setdefault(letter, []).append(letters[index + 1 :] or (words.pop(0) if words else ""))
                break
            flags[letter] = [""]
    return flags, words


def calls(argv: list[str]) -> Iterator[Call]:
    """A word that ends with `;` ends a command."""
    chain: list[list[str]] = [[]]
    for word in _options(argv[1:], "cfLST")[1] or ["new-session"]:
        if word.endswith(";") and not word.endswith("\\;"):
            chain[-1] += [word[:-1]] * (word != ";")
            chain.append([])
        else:
            chain[-1].append(re.sub(r"\\;$", ";", word))
    for name, *words in filter(None, chain):
        fitting = [full for full, (short, _) in _COMMANDS.items() if short == name]
        name = next(iter(fitting or [full for full in _COMMANDS if full.startswith(name)]), name)
        yield Call(name, *_options(words, _COMMANDS.get(name, ("", ""))[1]))


@dataclass(eq=False)
class Pane:
    id: int
    box: tuple[float, float, float, float] = (0, 0, 1, 1)  # left, top, right and bottom
    title: str | None = None
    used_at: int = 0
    shell: Any = None
    typed: str = ""  # and not run yet


@dataclass(eq=False)
class Window:
    name: str | None
    panes: list[Pane]
    is_synchronized: bool = False

    @property
    def active(self) -> Pane:
        return max(self.panes, key=lambda pane: pane.used_at)

    def beside(self, start: Pane, direction: str) -> Pane:
        """Of the panes across that edge, the one that was active last."""
        edge, facing, along = {"L": (0, 2, 1), "U": (1, 3, 0), "R": (2, 0, 1), "D": (3, 1, 0)}[direction]
        touching = [
            pane
            for pane in self.panes
            if math.isclose(pane.box[facing] % 1, start.box[edge] % 1)
            and min(pane.box[along + 2], start.box[along + 2]) > max(pane.box[along], start.box[along])
        ]
        return max(touching, key=lambda pane: pane.used_at, default=start)

    def lay_out(self, layout: str) -> None:
        total = len(self.panes)
        if rows := {"even-horizontal": 1, "even-vertical": total, "tiled": math.ceil(math.sqrt(total))}.get(layout):
            columns = math.ceil(total / rows)
            rows = math.ceil(total / columns)
            for index, pane in enumerate(self.panes):
                row, column = divmod(index, columns)
                right = 1 if index == total - 1 else (column + 1) / columns
                pane.box = (column / columns, row / rows, right, (row + 1) / rows)


@dataclass(eq=False)
class Session:
    name: str
    windows: dict[int, Window] = field(default_factory=dict)
    current: int = 0
    environ: dict[str, str] = field(default_factory=dict)

    def index(self, window: Window) -> int:
        return next(index for index, it in self.windows.items() if it is window)


class Place(NamedTuple):
    session: Session
    window: Window
    pane: Pane


def _named(names: dict[Any, str | None], wanted: str) -> Any:
    """As in tmux, the start of a name will do if only one has it."""
    exact = [key for key, name in names.items() if name == wanted.removeprefix("=")]
    begun = [key for key, name in names.items() if name and name.startswith(wanted)]
    return exact[0] if exact else begun[0] if len(begun) == 1 else None


class Server:
    def __init__(self, first_window: int, first_pane: int) -> None:
        self._first = {"base-index": first_window, "pane-base-index": first_pane}
        self.sessions: list[Session] = []
        self.shell: Any = None  # the one that started it, as it was then
        self._ids, self._clock = count(), count(1)

    def places(self) -> Iterator[Place]:
        for session in self.sessions:
            yield from (Place(session, it, pane) for _, it in sorted(session.windows.items()) for pane in it.panes)

    def _session(self, name: str) -> Session | None:
        return _named({it: it.name for it in self.sessions}, name) if name else [None, *self.sessions][-1]

    def _window(self, session: Session, name: str) -> Window | None:
        if not name or (name.isdecimal() and int(name) in session.windows):
            return session.windows[int(name or session.current)]
        return _named({it: it.name for it in session.windows.values()}, name)

    def _pane(self, window: Window, name: str) -> Pane | None:
        if name in ("", "+", "-"):
            return window.panes[
                (window.panes.index(window.active) + int((name and f"{name}1") or 0)) % len(window.panes)
            ]
        if name.isdecimal():
            return dict(enumerate(window.panes, self._first["pane-base-index"])).get(int(name))
        if (sides := set(name.strip("{}").split("-"))) <= _SIDES.keys():
            return min(window.panes, key=lambda pane: sum(_SIDES[it][1] * pane.box[_SIDES[it][0]] for it in sides))
        return None

    def find(self, target: str, wants_pane: bool = True) -> Place | None:
        """A bare word is tried as a pane, then as a window, and then as a session."""
        if "%" in target:
            return next((place for place in self.places() if target.endswith(f"%{place.pane.id}")), None)
        session_name, colon, rest = target.rpartition(":")
        word, dot, pane_name = rest.partition(".")
        tries = [("", "", word)] * (wants_pane and not dot) + [("", word, pane_name), (word, "", pane_name)]
        for names in [(session_name, word, pane_name)] if colon else tries:
            session = self._session(names[0])
            window = self._window(session, names[1]) if session else None
            if session and window and (pane := self._pane(window, names[2])):
                return Place(session, window, pane)
        return None

    def new_session(self, name: str, window_name: str | None) -> Place:
        self.sessions.append(session := Session(name.replace(".", "_").replace(":", "_")))
        return self._new_window(session, None, window_name, selects=True)

    def _new_window(self, session: Session, index: int | None, name: str | None, selects: bool) -> Place:
        if index is None or index in session.windows:
            index = next(number for number in count(self._first["base-index"]) if number not in session.windows)
        session.windows[index] = window = Window(name, [Pane(next(self._ids), used_at=next(self._clock))])
        session.current = index if selects else session.current
        return Place(session, window, window.active)

    def create(self, call: Call) -> Place | None:
        """A session or a window. None if a session of that name exists."""
        target, title = call.get("t"), call.get("n") or None
        if call.name == "new-session":
            name = call.get("s") or f"{target}-" * bool(target) + str(len(self.sessions))
            if self._session(f"={name}"):
                return None
            place = self.new_session(name, title)
            place.session.environ = call.environ
            return place
        name, colon, rest = target.rpartition(":")
        index = int(rest) if rest.isdecimal() and (colon or not self._session(f"={rest}")) else None
        found = self.find(f"{name}:" if colon or index is not None else target, wants_pane=False)
        session = (found or self.new_session(name or target or "0", None)).session
        return self._new_window(session, index, title, selects="d" not in call.flags)

    def split(self, place: Place, call: Call) -> Place:
        panes, old, is_after = place.window.panes, place.pane, "b" not in call.flags
        left, top, right, bottom = old.box
        x, y = (left + right) / 2, (top + bottom) / 2
        beside, above = (
            [(left, top, x, bottom), (x, top, right, bottom)],
            [(left, top, right, y), (left, y, right, bottom)],
        )
        old.box, box = (beside if "h" in call.flags else above)[:: 1 if is_after else -1]
        new = Pane(next(self._ids), box, used_at=0 if "d" in call.flags else next(self._clock))
        panes.insert(len(panes) * is_after if "f" in call.flags else panes.index(old) + is_after, new)
        return place._replace(pane=new)

    def _kill(self, level: str, place: Place) -> None:
        session, window, pane = place
        if level == "pane" and len(window.panes) > 1:
            window.panes.remove(pane)
        elif level in ("pane", "window") and len(session.windows) > 1:
            del session.windows[session.index(window)]
            session.current = session.current if session.current in session.windows else max(session.windows)
        else:
            self.sessions = [it for it in self.sessions if it is not session and level != "server"]
            self.shell = self.shell if self.sessions else None

    def formatted(self, form: str, place: Place) -> str:
        session, window, pane = place
        values = {"S": session.name, "I": session.index(window), "W": window.name or "bash", "D": f"%{pane.id}"}
        values["P"] = window.panes.index(pane) + self._first["pane-base-index"]
        names = {"session_name": "S", "window_index": "I", "window_name": "W", "pane_id": "D", "pane_index": "P"}
        form = form.replace("#{window_id}", "#S:#I")
        return re.sub(r"#\{(\w+)\}|#([SIWDP])", lambda it: str(values.get(it[2] or names.get(it[1], ""), "")), form)

    def answer(self, call: Call) -> str | None:
        """Carries out a command that starts nothing. Gives what it prints, or None if it fails."""
        name, target = call.name, call.get("t")
        if name.startswith("set-") and call.words[1:] and call.words[0] in self._first and call.words[1].isdecimal():
            self._first[call.words[0]] = int(call.words[1])
        place = self.find(f"{target}:" if name.endswith("session") and ":" not in target else target, "pane" in name)
        if not place:
            return None if name.startswith(("has", "list", "kill", "attach")) else ""
        session, window, pane = place
        match name, call.words:
            case _ if name.startswith("kill-"):
                self._kill(name.removeprefix("kill-"), place)
            case "select-pane", _ if "T" in call.flags:
                pane.title = call.get("T")
            case "select-pane" | "last-pane", _:
                if "l" in call.flags or name == "last-pane":
                    pane = sorted(window.panes, key=lambda it: it.used_at)[-2:][0]
                for direction in call.flags.keys() & set("LURD"):
                    pane = window.beside(pane, direction)
                pane.used_at = next(self._clock)
            case "select-window" | "next-window" | "previous-window", _:
                order, move = sorted(session.windows), {"next-window": 1, "previous-window": -1}.get(name, 0)
                session.current = order[(order.index(session.index(window)) + move) % len(order)]
            case "select-layout", [layout]:
                window.lay_out(layout)
            case "rename-window", [new]:
                window.name = new
            case "rename-session", [new]:
                session.name = new
            case "set-option" | "set-window-option", ["synchronize-panes", *value]:
                window.is_synchronized = value == ["on"] or not (value or window.is_synchronized)
            case "display-message", words if "p" in call.flags:
                return self.formatted("".join(words) or call.get("F"), place) + "\n"
            case "list-sessions" | "list-windows" | "list-panes", _:
                level = ("list-sessions", "list-windows", "list-panes").index(name)
                listed = {it[level]: it for it in self.places() if level == 0 or it[level - 1] is place[level - 1]}
                form = call.get("F") or ("#S: ", "#I: #W", "#P: #D")[level]
                return "".join(self.formatted(form, it) + "\n" for it in listed.values())
        return ""
