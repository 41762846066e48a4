"""A program's own terminal: its output goes to the log and the pane, and their keys come back."""

import fcntl
import os
import re
import select
import signal
import termios
import time
import tty
from contextlib import suppress
from typing import NamedTuple

from rlaunch.curves.printed import open_log
from rlaunch.runs.records import Process
from rlaunch.runs.rundir import RunDir

RECENT_BYTES = 32 * 1024
_DEBUGGER_PROMPT = re.compile(rb"(\(+Pdb\+*\)+|ipdb>) ")
_INPUT_FLAGS, _OUTPUT_FLAGS, _LOCAL_FLAGS, _CONTROL_KEYS = 0, 1, 3, 6
CTRL_C, ENTER = b"\x03", b"\r"


class Pane(NamedTuple):
    device: str
    term: str


class Terminal:
    def __init__(self, run: RunDir, process: Process) -> None:
        self._log = open_log(run, process.name)
        self._logs_output = not process.full_screen
        self._awaited = (process.ready.output or "").encode()
        self.recent = b""
        self.saw_awaited_output = False
        self.awaited_key: bytes | None = None  # the one that is for the supervisor, and not for the program
        self.saw_awaited_key = False

        self._master, self.device = os.openpty()
        os.set_blocking(self._master, False)
        # The terminal belongs to the supervisor's session. If it were the program's, a shell's exit would hang it
        # up under the trainer, and macOS would revoke it before the next start.
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        fcntl.ioctl(self.device, termios.TIOCSCTTY, 0)
        self._modes = termios.tcgetattr(self.device)
        self._modes[_OUTPUT_FLAGS] &= ~termios.ONLCR  # logs get plain newlines; the pane adds returns
        self._modes[_INPUT_FLAGS] &= ~termios.IXON  # a stray Ctrl-S must not freeze training
        self._modes[_CONTROL_KEYS][termios.VSUSP] = bytes([os.fpathconf(self.device, "PC_VDISABLE")])  # nor Ctrl-Z

        with suppress(OSError):
            os.mkfifo(run.keyboard(process.name), 0o600)
        self._keyboards = []
        with suppress(OSError):  # some file systems have no named pipes
            self._keyboards.append(os.open(run.keyboard(process.name), os.O_RDWR | os.O_NONBLOCK))
        self.has_pane, self.pane_was_closed = os.isatty(0), False
        if self.has_pane:
            tty.setraw(0)
            modes = termios.tcgetattr(0)
            modes[_OUTPUT_FLAGS] |= termios.OPOST
            termios.tcsetattr(0, termios.TCSANOW, modes)
            os.set_blocking(1, False)
            self._keyboards.append(0)
        self.resize()

    def reset(self) -> None:
        """Before each start of the program."""
        self.recent, self.saw_awaited_output = b"", False
        termios.tcsetattr(self.device, termios.TCSAFLUSH, self._modes)

    def resize(self) -> None:
        with suppress(OSError, termios.error):
            termios.tcsetwinsize(self._master, termios.tcgetwinsize(0) if self.has_pane else (24, 120))

    @property
    def lifeline(self) -> int:
        """While a program holds this descriptor, it can go on printing after its supervisor was killed."""
        return self._master

    @staticmethod
    def take_foreground() -> None:
        """In the new program's process: get the terminal's keys, as pdb and Ctrl-C need."""
        os.setpgid(0, 0)
        os.tcsetpgrp(0, os.getpid())
        signal.signal(signal.SIGTTOU, signal.SIG_DFL)

    @property
    def is_at_debugger_prompt(self) -> bool:
        return _DEBUGGER_PROMPT.search(self.recent[-2000:].rpartition(b"\n")[2]) is not None

    @property
    def is_mid_line(self) -> bool:
        return self.recent[-1:] not in (b"", b"\n")

    def quit_debugger(self) -> None:
        """pdb opens at SIGINT, and goes on waiting. Quitting it raises an exception, so `finally` still runs."""
        if self.is_at_debugger_prompt:
            with suppress(OSError):
                os.write(self._master, b"\x15quit\ny\n")  # Ctrl-U clears the line, and newer Pythons ask if we are sure

    def say(self, message: str) -> None:
        line = f"[rlaunch {time.strftime('%Y-%m-%d %H:%M:%S')}] {message}\n".encode(errors="replace")
        if self.is_mid_line:
            line, self.recent = b"\n" + line, self.recent + b"\n"
        self._log.write(line)
        self._show(line)

    def _show(self, output: bytes) -> None:
        """A frozen tmux server loses output rather than blocking the program."""
        while self.has_pane and output and select.select([], [1], [], 0.2)[1]:
            try:
                output = output[os.write(1, output) :]
            except OSError:
                return

    def _copy_output(self) -> None:
        output = os.read(self._master, 65536)
        window = self.recent + output
        self.saw_awaited_output = self.saw_awaited_output or self._awaited in window
        self.recent = window[-RECENT_BYTES:]
        if self._logs_output:
            self._log.write(output)
        self._show(output)

    def _pass_on(self, keys: bytes) -> None:
        if self.awaited_key == ENTER:  # there is no program to read the others
            self.saw_awaited_key |= ENTER in keys or b"\n" in keys
        elif self.awaited_key == CTRL_C and CTRL_C in keys and not self._reads_ctrl_c():
            self.saw_awaited_key = True
        else:
            os.write(self._master, keys)

    def _reads_ctrl_c(self) -> bool:
        """A debugger or an editor has its own use for it."""
        return self.is_at_debugger_prompt or not termios.tcgetattr(self.device)[_LOCAL_FLAGS] & termios.ISIG

    def pump(self, seconds: float, wake: int | None = None) -> bool:
        """Wait for output, keys or `wake`, and pass on what came. Whether there was output."""
        sources = [self._master, *self._keyboards, *([] if wake is None else [wake])]
        readable = select.select(sources, [], [], seconds)[0]
        for source in readable:
            with suppress(OSError):
                if source == self._master:
                    self._copy_output()
                elif source == 0 and not os.isatty(0):  # a terminal that was hung up is one no longer
                    self._keyboards.remove(source)
                    self.has_pane, self.pane_was_closed = False, True
                elif (keys := os.read(source, 4096)) and source != wake:
                    self._pass_on(keys)
        return self._master in readable

    def drain(self) -> None:
        for _ in range(256):
            if not self.pump(0):
                return
