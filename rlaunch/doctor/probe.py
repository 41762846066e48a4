"""What `doctor` asks of a run's interpreter, which may be any Python from 3.6 on."""

import importlib
import sys
import warnings
from typing import Any, Iterator  # noqa: UP035


def _cuda(torch: Any) -> "dict[str, Any]":
    count, problem = 0, None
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
    return {"build": torch.version.cuda, "count": count, "error": problem, "reason": reason}


def imports(*modules: str) -> "Iterator[tuple[str, dict[str, Any]]]":
    """Imports the modules together, and then asks torch about GPUs."""
    sys.path.pop()  # the working folder, which a script in another folder does not import from
    for name in modules:
        try:
            facts: dict[str, Any] = {"version": str(getattr(importlib.import_module(name), "__version__", ""))}
        except BaseException as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            facts = {"error": f"{type(error).__name__}: {error}", "missing": missing}
        yield name, facts
    if hasattr(sys.modules.get("torch"), "cuda"):
        yield "cuda", _cuda(sys.modules["torch"])
