"""`rlaunch export`."""

import json
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from rlaunch.cli import options, output, subject
from rlaunch.cli.commands.play import player_command, run_player
from rlaunch.common.errors import UserError

EXPORT_MODULES = ["onnx", "onnxscript", "onnxruntime"]


def _show(result: dict[str, Any]) -> None:
    print(f"Wrote {result['file']}: the policy of step {result['step']:,} for {result['env_id']}.")
    for side in ("inputs", "outputs"):
        arrays = (f"{name} {facts['type']}{facts['shape']}" for name, facts in result[side].items())
        print(f"  {side:8}{', '.join(arrays)}")
    print("Begin each episode with a `state` of zeros, and then pass `next_state` back in.")
    if result["wrappers"]:
        print("The file does not hold the run's env.wrappers, so put them around your environment.")
    difference, steps = result["largest_difference"], result["checked_steps"]
    print(f"Over {steps} steps, onnxruntime's outputs were within {difference:.1g} of torch's.")


def export(
    run: options.Run = None,
    file: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.onnx", help="Where to.")] = Path("policy.onnx"),
    checkpoint: options.Checkpoint = "latest",
    sample: Annotated[bool, typer.Option("--sample", help="Draw actions as eval does, not the likeliest.")] = False,
    python: options.Python = None,
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Write the policy, with its preprocessing and its memory, as an ONNX file.

    \b
    Examples:
      rlaunch export pendulum-ppo -o policy.onnx
      rlaunch export pong-feudal --checkpoint best --sample -o pong.onnx
    """
    from rlaunch.launch.agent_packages import require_modules

    file = file.expanduser().absolute()
    if file.suffix.lower() != ".onnx":
        raise UserError("--output: end the file's name in .onnx.")
    if file.is_dir() or not os.access(file.parent, os.W_OK):
        raise UserError(f"--output: cannot write {file}. Make its folder, or choose another.")
    argv, environ = player_command(
        subject.best_run(run), "rlaunch.play.export", python, trust, checkpoint=checkpoint,
        greedy=not sample, output=str(file),
    )  # fmt: skip
    require_modules("Exporting", argv[0], environ, EXPORT_MODULES, None)
    with tempfile.NamedTemporaryFile(prefix="rlaunch-export-") as answer:
        run_player([*argv, answer.name], environ, "Exporting")
        result = json.load(answer)
    output.print_json(result) if as_json else _show(result)
