"""What `rlaunch eval` and `export` print."""

from pathlib import Path
from typing import Any

from rlaunch.cli import output

BAR_CELLS = 20


def margin(score: dict[str, Any]) -> float:
    interval = score["confidence_interval"]
    return (interval[1] - interval[0]) / 2 if interval else 0


def plot_intervals(result: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    tests, train, figure = result["intervals"], result["mean_return"], Figure((8, 4), 110, layout="constrained")
    axes = figure.add_subplot(xlabel="first test level", ylabel="mean return, with 95% intervals")
    starts, means = [str(test["start_level"]) for test in tests], [test["mean_return"] for test in tests]
    axes.errorbar(starts, means, [margin(test) for test in tests], fmt="o", capsize=4, label="test")
    axes.axhline(train, color="C1", label="train")
    axes.axhspan(train - margin(result), train + margin(result), color="C1", alpha=0.15)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def _show_intervals(result: dict[str, Any]) -> None:
    numeric = ("return", "gap", "normalised")
    table, scores = output.table("levels", *numeric, "", numeric=numeric), [result, *result["intervals"]]
    means = [score["mean_return"] for score in scores]
    lowest, span = min(*means, 0), max(*means, 0) - min(*means, 0)
    for score in scores:
        levels = "train"
        if score is not result:
            levels = (
                f"{score['start_level']}-{score['start_level'] + score['num_levels'] - 1}" + "*" * score["trained_on"]
            )
        mean = f"{score['mean_return']:.2f} ± {margin(score):.2f}"
        bar = "#" * round(BAR_CELLS * (score["mean_return"] - lowest) / (span or 1))
        table.add_row(levels, mean, output.number(score.get("gap")), output.number(score["normalised"], 3), bar)
    output.console().print(table)
    overlap = " * holds levels that were trained on." * any(test["trained_on"] for test in result["intervals"])
    print(f"± is a 95% interval; the gap is train minus test.{overlap}")


def _mean(score: dict[str, Any]) -> str:
    interval = score["confidence_interval"]
    spread = f" (95% interval {interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
    return f"{score['mean_return']:.2f}{spread}"


def show(result: dict[str, Any]) -> None:
    print(f"mean return {_mean(result)} over {result['episodes']} episodes of {result['env_id']}")
    print(f"from {min(result['returns']):g} to {max(result['returns']):g}; checkpoint of step {result['step']:,}")
    if result["protocol"]:
        if result["normalised"] is not None:
            print(f"human-normalised {result['normalised']:.2f}, where a random policy has 0 and a human 1")
        print(f"protocol: {result['protocol']}")
    if result["metrics"]:
        print("  ".join(f"{name} {value:,.2f}" for name, value in result["metrics"].items()))
    if "goals" in result:
        print(f"That is with {result['goals']} goals. With its manager's own, it scores {_mean(result['own_goals'])}.")
    if "intervals" in result:
        _show_intervals(result)


def show_export(result: dict[str, Any]) -> None:
    print(f"Wrote {result['file']}: the policy of step {result['step']:,} for {result['env_id']}.")
    for side in ("inputs", "outputs"):
        arrays = (f"{name} {facts['type']}{facts['shape']}" for name, facts in result[side].items())
        print(f"  {side:8}{', '.join(arrays)}")
    print("Begin each episode with a `state` of zeros, and then pass `next_state` back in.")
    if result["wrappers"]:
        print("The file does not hold the run's env.wrappers, so put them around your environment.")
    if names := ", ".join(result["wrappers_with_state"]):
        print(f"Give {names} the statistics in the file's metadata `wrapper_state`, as policy.make_env() does.")
    difference, steps = result["largest_difference"], result["checked_steps"]
    print(f"Over {steps} steps, onnxruntime's outputs were within {difference:.1g} of torch's.")
