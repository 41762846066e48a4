"""What `--dry-run` shows. Of the environment it shows only what cannot be a secret."""

import re
import shlex
from typing import Any

from rlaunch.cli import output
from rlaunch.config.stored import public_settings
from rlaunch.curves.discovery import without_hook
from rlaunch.launch.executors import executor_for
from rlaunch.launch.plan import THREAD_VARIABLES, caller_environ
from rlaunch.launch.start import HIDDEN, Planned
from rlaunch.runs.liveness import PROCESS_MARK, RUN_MARK
from rlaunch.runs.records import Process

MAX_ANNOUNCED = 2
_HARMLESS = {
    "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONFAULTHANDLER",
    "VIRTUAL_ENV", "CONDA_PREFIX", *THREAD_VARIABLES,
}  # fmt: skip
_UNINTERESTING = {RUN_MARK, PROCESS_MARK, "PATH", "PWD"}


def _describe(process: Process, caller: dict[str, str]) -> dict[str, Any]:
    environ = {
        name: value if name in _HARMLESS else HIDDEN
        for name, value in sorted(without_hook(process.env).items())
        if name not in _UNINTERESTING and (name in _HARMLESS or caller.get(name) != value)
    }
    keys = ("name", "argv", "cwd", "cores", "after", "restart")
    return {key: getattr(process, key) for key in keys} | {"environ": environ}


def plan_json(planned: Planned) -> dict[str, Any]:
    manifest, caller = planned.manifest, caller_environ()
    return {
        "name": manifest.name,
        "mode": manifest.mode,
        "dir": str(planned.run.path),
        "ports": manifest.ports,
        "notices": planned.notices,
        "settings": public_settings(planned.profile),
        "processes": [
            _describe(process, caller) | {"node": manifest.nodes[member.node].name if manifest.nodes else None}
            for process, member in zip(planned.processes, manifest.members, strict=True)
        ],
        "batch_script": executor_for(manifest.mode).batch_script(planned.run, manifest, planned.profile),
    }


def plan_text(planned: Planned) -> str:
    plan = plan_json(planned)
    lines = [f"{plan['name']} would run in {plan['mode']} mode, in {plan['dir']}"]
    for process in plan["processes"]:
        facts = {
            "command": shlex.join(process["argv"]),
            "folder": process["cwd"],
            "environ": " ".join(f"{name}={value}" for name, value in process["environ"].items()),
            "node": process["node"],
            "cores": ",".join(map(str, process["cores"] or [])),
            "after": ", ".join(process["after"]),
            "restart": process["restart"],
        }
        lines += ["", process["name"], *(f"  {label:8} {value}" for label, value in facts.items() if value)]
    return "\n".join([*lines, "", plan["batch_script"].rstrip()] if plan["batch_script"] else lines)


def announce_commands(planned: Planned) -> None:
    needed = [process for process in planned.processes if not process.optional]
    lines = [f"  {process.name}: {shlex.join(process.argv)}" for process in needed[:MAX_ANNOUNCED]]
    # Beyond these, only a command that differs in more than its numbers is news.
    seen = {re.sub(r"\d+", "", line) for line in lines}
    for process in needed[MAX_ANNOUNCED:]:
        if (shape := re.sub(r"\d+", "", line := f"  {process.name}: {shlex.join(process.argv)}")) not in seen:
            seen.add(shape)
            lines.append(line)
    more = [f"  and {len(needed) - len(lines)} more like these"] * (len(lines) < len(needed))
    output.note("\n".join([f"Starting in {planned.manifest.cwd}:", *lines, *more]))
