"""A comparison in the terminal."""

from rlaunch.cli import output
from rlaunch.cli.views import curves
from rlaunch.results.comparison import RETURN, Comparison

CURVE_ROWS = 16


def show(comparison: Comparison, as_json: bool) -> None:
    if as_json:
        output.print_json(comparison)
        return
    console, groups = output.console(), comparison.groups
    lines = {group.label: [(step, mean) for step, mean, _ in group.curve] for group in groups}
    console.print(curves.draw(console, lines, min(console.width, 100), CURVE_ROWS))
    goal = "threshold" if comparison.threshold is None else f"{comparison.threshold:g}"
    if comparison.metric != RETURN:
        goal = f"{comparison.metric.replace('_', ' ')} {goal}"
    measured = dict.fromkeys(name for group in groups for name in group.metrics)
    numeric = ("final return", *(name.replace("_", " ") for name in measured), "reached", f"steps to {goal}", "time")
    table = output.table("runs", *numeric, "settings that differ", numeric=numeric)
    for group in groups:
        interval = "" if group.interval is None else f" ± {group.interval:.2f}"
        table.add_row(
            "\n".join(group.runs),
            output.number(group.final_return) + interval,
            *(output.number(group.metrics.get(name)) for name in measured),
            f"{group.reached}/{len(group.runs)}",
            output.number(group.steps_to_threshold, 0),
            output.duration(group.seconds_to_threshold),
            "\n".join(f"{key}={value}" for key, value in group.settings.items() if value is not None),
        )
    console.print(table)
    if any(group.interval is not None for group in groups):
        console.print("± is a 95% interval over seeds; steps and time are medians.", style="dim")
    for run in comparison.runs:
        if run.state != "finished":
            console.print(f"{run.name} is {run.state}, at step {run.step:,}.", style="yellow")
