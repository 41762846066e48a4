"""Running code as it was. Python reads its modules from the frozen copy, and all paths keep their meaning."""

import os
from collections.abc import Mapping
from pathlib import Path

import rlaunch
from rlaunch.launch.snapshot.record import Code, digest_of, hash_of

_HOOK_FOLDER = str(Path(rlaunch.__file__).parent / "scripts" / "frozen")


def frozen_environ(folder: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables with which every Python that a program starts reads from `folder`."""
    search_path = os.pathsep.join(filter(None, [_HOOK_FOLDER, environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": search_path, "RLAUNCH_FROZEN_CODE": folder}


def limits_of_freezing(code: Code) -> list[str]:
    """Notices of what will be read from the user's folder after all."""
    notices = [f"{problem}. An edit there reaches later runs." for problem in code.problems]
    if code.unfrozen_by:
        notices.append(
            f"The code cannot be frozen, because `{code.unfrozen_by}` hides PYTHONPATH from Python. Each run reads "
            "it as it then is, and runs from before and after an edit are compared apart. To freeze it, extend the "
            "variable, as in PYTHONPATH=$PYTHONPATH:src, or set it in `environ`."
        )
    elif others := [name for name in code.named if not name.endswith(".py")]:
        notices.append(
            f"Only Python files can be frozen, so each run reads {', '.join(others)} as it then is. "
            "Runs from before and after an edit are compared apart."
        )
    return notices


def digest_now(code: Code, folder: Path, notices: list[str]) -> str:
    """Of what a run that starts now will read: the frozen Python files, and the others as they are."""
    frozen = {name for name in code.hashes if name.endswith(".py") and (folder / "files" / name).is_file()}
    live = [name for name in code.hashes if code.unfrozen_by or name not in frozen]
    now = {name: hash_of(Path(code.root, name)) or "" for name in live}
    if edited := [name for name in live if now[name] != code.hashes[name]]:
        notices.append(f"{', '.join(edited[:3])} cannot be frozen and has changed, so this run counts as other code.")
    return digest_of(sorted((code.hashes | now).items()))
