"""`probe.py FOLDER MODULE...` imports the modules together and asks torch about GPUs, on any Python 3.

Each answer is printed as it comes, so that a crash shows how far we got.
"""

import importlib
import json
import sys
import warnings

MARK = "rlaunch-probe:"


def answer(subject: str, **facts: object) -> None:
    print("\n" + MARK + json.dumps(dict(facts, subject=subject)), flush=True)


def _probe_cuda() -> None:
    torch, problem = sys.modules["torch"], None
    count = 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
            if count:  # cuDNN and cuBLAS are loaded on first use
                image = torch.nn.Conv2d(1, 1, 1).cuda()(torch.ones(1, 1, 2, 2).cuda())
                (image @ image).sum().item()
        except Exception as error:
            problem = str(error)
    reason = str(caught[0].message) if caught else None
    answer("cuda", build=torch.version.cuda, count=count, error=problem, reason=reason)


if __name__ == "__main__":
    sys.path[0] = sys.argv[1]
    for name in sys.argv[2:]:
        try:
            module = importlib.import_module(name)
            answer(name, version=str(getattr(module, "__version__", "")))
        except BaseException as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            answer(name, error="".join([type(error).__name__, ": ", str(error)]), missing=missing)
    if hasattr(sys.modules.get("torch"), "cuda"):
        _probe_cuda()
