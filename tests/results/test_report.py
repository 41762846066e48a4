"""A comparison as tables and as a figure."""

import csv
import io
import re

import numpy as np
import pytest
from harness import RLAUNCH
from rich.console import Console
from script_runs import ScriptRun

from rlaunch.cli.views import comparison as view
from rlaunch.common.errors import UserError
from rlaunch.results import plots, tables
from rlaunch.results.comparison import compare
from rlaunch.results.reading import Curve
from rlaunch.runs.records import Cause

MEAN = "rollout/ep_rew_mean"


def study(folder, tasks=("Ant",), rates=("1_a", "2|&%"), seeds=(0, 1, 2)):
    """Run `seed` of the n-th rate ends at 10 n + seed."""
    return [
        ScriptRun(folder / f"{task}-{n}-{seed}", f"python t.py --env {task} --lr {rate} --seed {seed}")
        .log([(0, -4), (500, 0), (1000, 10 * n + seed)], MEAN)
        .finish()
        for task in tasks
        for n, rate in enumerate(rates)
        for seed in seeds
    ]


def test_markdown_and_latex_have_a_row_for_each_setting_and_keep_text_as_text(tmp_path):
    table = tables.settings_table(compare(study(tmp_path), threshold=5))
    assert list(tables.markdown(table))[:4] == [
        r"| setting   | runs | final return | reached | steps to 5 |  time |",
        r"| --------- | ---: | -----------: | ------: | ---------: | ----: |",
        r"| lr=1\_a   |    3 |  1.00 ± 2.48 |     0/3 |          - |     - |",
        r"| lr=2\|\&% |    3 | 11.00 ± 2.48 |     3/3 |      1,000 | 0m03s |",
    ]
    latex = [" ".join(line.split()) for line in tables.latex(table)]
    assert latex[1] == r"\begin{tabular}{lrrrrr}"
    assert latex[6] == r"lr=2\textbar{}\&\% & 3 & 11.00 $\pm$ 2.48 & 3/3 & 1,000 & 0m03s \\"


def test_the_table_fits_a_narrow_terminal_without_breaking_a_figure(cli, pane):
    study(cli.home / "runs", tasks=("HalfCheetah-v4", "Walker2d-v4"))
    screen = pane(cli, *RLAUNCH, "compare", size=(60, 80)).shows("stratified")
    rows = [" ".join(line.split()) for line in screen.splitlines()]
    assert sum(row.startswith("HalfCheetah-v4 lr=2|&% 3 11.00 ± 2.48") for row in rows) == 1


def curve(values):
    steps = np.linspace(0, 999, len(values)).round().astype(int)
    return Curve(steps, steps * 1.0, np.array(values, float))


def test_smoothing_is_a_centred_mean_over_the_stated_steps():
    spike = plots.mean_line([curve([101 * (step == 500) for step in range(1000)])], smooth=100, band="se")
    assert spike.mean.tolist() == pytest.approx([float(450 <= step <= 550) for step in range(1000)])
    slope = plots.mean_line([curve([0, 999])], smooth=300, band="se")
    assert slope.mean == pytest.approx(slope.steps)


@pytest.mark.parametrize(
    "band, half", [("se", 3**-0.5), ("std", 1), ("ci", 4.302653 / 3**0.5), ("range", 1), ("none", 0)]
)
def test_each_band_has_its_width(band, half):
    line = plots.mean_line([curve([level, level]) for level in (4, 5, 6)], smooth=0, band=band)
    assert (line.low[0], line.mean[0], line.high[0]) == pytest.approx((5 - half, 5, 5 + half))


def test_a_figure_has_a_panel_for_each_task_with_its_bands_inside(tmp_path):
    compared = compare(study(tmp_path, tasks=("Ant", "Hop"), seeds=(0, 50)), legend=["$a$", "_b"])
    figure = plots.draw(compared, plots.PlotOptions(smooth=200, band="ci", size=(6, 3), ylabel="score"))
    assert [axes.get_title() for axes in figure.axes] == ["Ant", "Hop"] and figure.axes[0].get_ylabel() == "score"
    assert figure.get_size_inches().tolist() == [6, 3]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["$a$", "_b"]
    assert "over 200 steps" in figure.legends[0].get_title().get_text()
    for axes in figure.axes:
        heights = np.concatenate([band.get_paths()[0].vertices[:, 1] for band in axes.collections])
        assert axes.get_ylim()[0] < heights.min() < -200 and 300 < heights.max() < axes.get_ylim()[1]
    plots.write_plot(compared, tmp_path / "a.PDF", plots.PlotOptions())
    assert b"/Type3" not in (pdf := (tmp_path / "a.PDF").read_bytes()) and pdf.startswith(b"%PDF")


def test_sizes_and_windows_as_people_type_them():
    assert [plots.parse_steps(text) for text in ("20k", "1.5M", "10,000", "1e4", "0")] == [2e4, 1.5e6, 1e4, 1e4, 0]
    assert plots.parse_size("5.5 X 3in") == (5.5, 3)
    for parse, text in ((plots.parse_steps, "-1"), (plots.parse_steps, "nan"), (plots.parse_size, "800x600")):
        with pytest.raises(UserError, match="such as"):
            parse(text)


def seeded(folder, name, seed, points, state="finished", options=""):
    return ScriptRun(folder / name, f"python t.py --seed {seed} {options}").log(points, MEAN).finish(state)


def every_format(compared):
    table = tables.settings_table(compared)
    return [" ".join("\n".join(render(table)).split()) for render in (tables.markdown, tables.latex)]


def test_a_seed_that_crashed_or_ended_early_is_in_no_mean_and_every_format_says_so(tmp_path):
    runs = [seeded(tmp_path, f"whole-{seed}", seed, [(10, 0), (500, 0), (1000, 10 * seed)]) for seed in (1, 2)]
    runs += [seeded(tmp_path, "crashed", 3, [(10, 900)], "failed"), seeded(tmp_path, "short", 4, [(10, 0), (500, 70)])]
    compared = compare(runs, threshold=15)
    (group,) = compared.groups
    assert (group.runs, group.left_out, group.final_return) == (["whole-1", "whole-2"], ["crashed", "short"], 15)
    assert (group.reached, group.curve[-1][1], compared.aggregates[0].runs) == (1, 15, 2)
    assert [note.split()[0] for note in compared.notes] == ["crashed", "short"]
    for text in every_format(compared):
        assert re.search(r"train . 2 . 2 . 15\.00 .* 1/2 ", text) and "2 unfinished or short run(s)" in text
    tables.write_csv(compared, stream := io.StringIO())
    assert [row["left_out"] for row in csv.DictReader(io.StringIO(stream.getvalue()))] == ["", "", "failed", "short"]
    asked = compare(runs, unfinished=True)
    assert (asked.groups[0].seeds, asked.groups[0].final_return) == (4, 250)
    assert all("count at their last value" in text for text in every_format(asked))


def test_a_row_with_no_finished_run_has_a_curve_and_no_final_value(tmp_path):
    compared = compare([seeded(tmp_path, "a", 1, [(1, 1), (2, 2)], "stopped")])
    assert compared.groups[0].final_return is None and compared.groups[0].curve[-1] == (2, 2, 0)
    assert plots.draw(compared, plots.PlotOptions()).legends[0].get_texts()[0].get_text() == "train (unfinished)"


def test_runs_of_as_many_episodes_are_not_short(tmp_path):
    runs = [seeded(tmp_path, str(length), length, [(length, 0), (2 * length, length)]) for length in (10, 50)]
    assert compare(runs).groups[0].final_return == 30


def test_a_seed_that_was_run_again_counts_once(tmp_path):
    runs = [
        seeded(tmp_path, f"r{n}", seed, [(1, 0), (2, end)]) for n, (seed, end) in enumerate([(1, 19), (1, 21), (2, 30)])
    ]
    compared = compare(runs)
    assert (compared.groups[0].final_return, compared.groups[0].curve[-1][1], compared.aggregates[0].iqm) == (
        25,
        25,
        25,
    )
    assert "| seeds |" in every_format(compared)[0] and "| 2 | 25.00 ± 63.53 |" in every_format(compared)[0]


def test_the_lowest_is_the_best_when_minimizing(tmp_path, capsys):
    runs = [
        ScriptRun(tmp_path / f"r{x}", f"python t.py --x {x}", "metrics.minimize=true")
        .log([(1, 101), (9, x)], MEAN)
        .finish()
        for x in range(10, 21)
    ]
    compared = compare(runs, threshold=11.5)
    assert [group.reached for group in compared.groups] == [1, 1] + [0] * 9
    assert compare(runs).threshold == 19.1 and not compare(runs, minimize=False).minimize
    view.show(compared, as_json=False)
    assert set(re.findall(r"x=(\d+)", capsys.readouterr().out.partition("setting ")[0])) == set(map(str, range(10, 18)))


def test_two_versions_of_the_code_are_named_in_every_format(tmp_path):
    runs = [ScriptRun(tmp_path / code, code=code, task="t.py").log([(1, 1)]).finish() for code in ("old", "new")]
    assert all("code v2" in text and "t.py ran in 2 versions" in text for text in every_format(compare(runs)))


def test_the_csv_keeps_numbers_as_numbers_and_formulas_as_text(tmp_path):
    values = ["-0.5", "-1e-3", "=1+1", "-1+A1"]
    runs = [ScriptRun(tmp_path / f"r{n}", "python t.py", f"vars.x={x}").finish() for n, x in enumerate(values)]
    tables.write_csv(compare(runs), stream := io.StringIO())
    cells = [row["settings.vars.x"] for row in csv.DictReader(io.StringIO(stream.getvalue()))]
    assert cells == ["-0.5", "-1e-3", "'=1+1", "'-1+A1"]


@pytest.mark.parametrize("count", [1, 2, 7, 40])
@pytest.mark.parametrize("is_terminal", [True, False])
def test_any_number_of_curves_is_drawn(count, is_terminal):
    lines = {f"run-{number}": [(0, 0), (10, number)] for number in range(count)}
    picture = view.draw(Console(force_terminal=is_terminal), lines, 80, 16).plain
    assert "└──" in picture and (count == 1 or all(name in picture for name in lines))


def test_a_run_that_reached_its_time_limit_counts(tmp_path):
    script = ScriptRun(tmp_path / "run").log([(1, 7)])
    script.dir.end("stopped", "it reached its time limit", cause=Cause.TIME_LIMIT)
    assert compare([script.finish()]).groups[0].final_return == 7
