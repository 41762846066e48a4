"""`rlaunch label`."""

from typing import Annotated

import typer

from rlaunch.cli import options, output, subject
from rlaunch.common.errors import RunError, UserError, suggest
from rlaunch.runs.rundir import RunDir


def _labels_of(run: RunDir) -> list[str]:
    if (labels := run.labels.read()) is None and run.labels.exists():
        raise RunError(f"{run.labels.path} is damaged. Make it a JSON list of texts, or delete it.")
    return labels or []


def label(
    run: Annotated[
        str,
        typer.Argument(metavar="RUN", help="A run, or a sweep for all its runs.", autocompletion=options.complete_run),
    ],
    texts: Annotated[list[str] | None, typer.Argument(metavar="TEXT...", show_default=False)] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take these labels off.")] = False,
    as_json: options.Json = False,
) -> None:
    """Label a run, and print its labels. `status --label TEXT` finds it again.

    \b
    Examples:
      rlaunch label pong-a3c baseline "figure 2"
      rlaunch label pong-a3c --remove baseline
    """
    found, texts = subject.find(run), texts or []
    if not remove and not all(text.strip() and text.isprintable() for text in texts):
        raise UserError("A label is one line of text, and cannot be empty.")
    before = {each: _labels_of(each) for each in found.runs()}
    known = {text for labels in before.values() for text in labels}
    if remove and not texts:
        raise UserError(f"Name the labels to remove. {run} has: {', '.join(sorted(known)) or 'none'}.")
    if remove and (missing := [text for text in texts if text not in known]):
        raise UserError(f"{run} has no label '{missing[0]}'. {suggest(missing[0], known) if known else ''}".strip())
    after = {}
    for each, labels in before.items():
        after[each.name] = [it for it in labels if it not in texts] if remove else [*dict.fromkeys(labels + texts)]
        if after[each.name] != labels:
            each.labels.write(after[each.name])
    if as_json:
        output.print_json(after)
    else:
        for name, labels in after.items():
            print(f"{name}: {', '.join(labels) or '(no labels)'}")
