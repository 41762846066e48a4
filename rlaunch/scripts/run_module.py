"""Runs a module of this copy of rlaunch in any interpreter, from Python 3.6 on.

    run_module.py MODULE [ARGUMENT...]          calls `MODULE.main(*arguments)`
    run_module.py MODULE:FUNCTION JSON FILE     answers `machine.python.ask`

Only the package is borrowed. Putting its parent on sys.path would bring all of another environment along.
"""

import gc
import importlib.util
import json
import os
import sys
import types
from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))


def _import(name: str) -> Any:
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != os.path.realpath(HERE)]
    spec = importlib.util.spec_from_file_location("rlaunch", os.path.join(os.path.dirname(HERE), "__init__.py"))
    assert spec and spec.loader
    sys.modules["rlaunch"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["rlaunch"])
    gc.disable()  # importing torch makes no garbage, and a fifth of its time went on looking for some
    module = importlib.import_module(name)
    if sys.version_info >= (3, 7):  # noqa: UP036
        gc.freeze()
    gc.enable()
    sys.path.append(os.getcwd())  # for `module:name`; last, so that a user's random.py shadows nothing
    return module


def _answer(reference: str, arguments: str, path: str) -> None:
    """Each item of a generator is written as it comes, so that a crash shows how far it got."""
    module, _, function = reference.partition(":")
    with open(path, "w", buffering=1) as file:
        try:
            answer = getattr(_import(module), function)(*json.loads(arguments))
            if isinstance(answer, types.GeneratorType):
                for item in answer:
                    print(json.dumps(["item", item]), file=file)
                print(json.dumps(["items", None]), file=file)
            else:
                print(json.dumps(["value", answer]), file=file)
        except Exception as error:
            if not hasattr(error, "exit_status"):  # a UserError, whose module needs a newer Python
                raise
            print(json.dumps(["error", [str(error), error.exit_status]]), file=file)


def _run(name: str, *arguments: str) -> None:
    module = _import(name)
    from rlaunch.common.errors import UserError

    try:
        module.main(*arguments)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    _answer(*sys.argv[1:]) if ":" in sys.argv[1] else _run(*sys.argv[1:])
