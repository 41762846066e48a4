"""`run_module.py MODULE [ARGUMENT...]` calls `MODULE.main(*arguments)` from this copy of rlaunch.

Only the package is borrowed. Putting its parent on sys.path would bring all of another environment along.
"""

import gc
import importlib.util
import os
import sys

if __name__ == "__main__":
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location("rlaunch", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["rlaunch"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["rlaunch"])
    from rlaunch.common.errors import UserError

    gc.disable()  # importing torch makes no garbage, and a fifth of its time went on looking for some
    module = importlib.import_module(sys.argv[1])
    gc.freeze()
    gc.enable()
    sys.path.append(os.getcwd())  # for `module:name`; last, so that a user's random.py shadows nothing
    try:
        module.main(*sys.argv[2:])
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
