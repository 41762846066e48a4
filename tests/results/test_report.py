"""A comparison as tables and as a figure."""

import numpy as np
import pytest
from harness import RLAUNCH
from script_runs import ScriptRun

from rlaunch.common.errors import UserError
from rlaunch.results import plots, tables
from rlaunch.results.comparison import compare
from rlaunch.results.reading import Curve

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
