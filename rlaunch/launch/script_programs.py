"""The programs that a profile lists under `processes`."""

import os
import sys
from collections.abc import Iterator, Mapping

from rlaunch.common.errors import UserError
from rlaunch.config import placeholders
from rlaunch.config.schema import MAX_PROCESSES, ProcessSettings, Ready
from rlaunch.launch.programs import SCRIPT_BYTES, Program, Site, Spread, Workload
from rlaunch.runs.records import Readiness


def _readiness(ready: Ready | None, ports: Mapping[str, int], values: Mapping[str, str]) -> Readiness:
    if ready is None:
        return Readiness()
    port = (ports.get(ready.port) or int(ready.port)) if ready.port else None
    output, file = (text and placeholders.fill(text, values) for text in (ready.output, ready.file))
    return Readiness(port, output, file, ready.exit, timeout=ready.timeout)


class ScriptPrograms(Workload):
    reports = False

    def default_workers(self, cores: int) -> int:
        return 1

    def port_names(self) -> list[str]:
        return placeholders.port_names(self.profile)

    @property
    def _needed(self) -> list[ProcessSettings]:
        return [settings for settings in self.profile.processes.values() if not settings.optional]

    def busy_count(self) -> int:
        return sum(settings.instances(self.workers) for settings in self._needed)

    def gpu_count(self) -> int:
        wanted = sum((settings.gpus or 0) * settings.instances(self.workers) for settings in self._needed)
        return wanted or int(bool(self.profile.gpus))

    def bytes_per_process(self) -> int:
        return SCRIPT_BYTES

    def _instances(self, name: str) -> list[str]:
        settings = self.profile.processes[name]
        return [name] if settings.count is None else [f"{name}-{i}" for i in range(settings.instances(self.workers))]

    def spread(self) -> Spread:
        counted = [name for name, settings in self.profile.processes.items() if settings.count is not None]
        names = [instance for name in counted for instance in self._instances(name)]
        return Spread(names, int(len(counted) < len(self.profile.processes)))

    def _program(self, site: Site, name: str, index: int, settings: ProcessSettings, threads: int) -> Program:
        own_values = {"index": str(index)}
        values = {**site.values, **own_values}
        argv = [placeholders.fill(word, values) for word in placeholders.split_command(settings.command)]
        argv[0] = site.python if argv[0] in ("python", "python3") else os.path.expanduser(argv[0])
        rules = {
            "after": [instance for other in settings.after for instance in self._instances(other)],
            "ready": _readiness(settings.ready, site.ports, values),
            "restart": settings.restart,
            "stall_timeout": settings.stall_timeout,
            "stop_signal": settings.stop_signal,
            "independent": settings.independent,
            "main": settings.main,
            "optional": settings.optional,
        }
        return Program(name, argv, settings.gpus, threads, settings.environ, own_values, settings.cwd, rules, True)

    def programs(self, site: Site) -> Iterator[Program]:
        total = sum(len(self._instances(name)) for name in self.profile.processes)
        if total > MAX_PROCESSES:
            raise UserError(f"This profile makes {total} processes, and the limit is {MAX_PROCESSES}. Use fewer.")
        for name, settings in self.profile.processes.items():
            for index, instance in enumerate(self._instances(name)):
                yield self._program(site, instance, index, settings, threads=max(1, site.cores // total))

    def code_words(self) -> list[str]:
        commands = (placeholders.split_command(settings.command) for settings in self._needed)
        return [word for command in commands for word in command]

    def task(self) -> str | None:
        if self.profile.env:
            return self.profile.env.id
        words = self.code_words()
        return os.path.basename(next((word for word in words if word.endswith((".py", ".sh"))), words[0]))

    def tensorboard(self, site: Site) -> tuple[str, str]:
        return sys.executable, str(site.run.path)
