"""The README's chart of accuracy against speed, drawn from the tables of docs/performance.md."""

from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks import ROOT
from benchmarks.context import Context
from benchmarks.published import figure

CHART = ROOT / "docs/accuracy-and-speed.png"
# Sets that the language model was not trained on: an easy one and a hard one.
TITLES = {"CR": "CR: product reviews, 2 labels", "Emotion": "Emotion: tweets, 6 labels"}
NOTE = (
    "8 training rows a label, 1,000 unlabeled rows where they are named, and 500 test rows, on one CPU core in fp32.\n"
    "Accuracy has a standard error of about 2 points."
)
RUNS = {"default": "auto", "--unlabeled": "auto `--unlabeled`", "--unlabeled --fast": "auto `--unlabeled --fast`"}


class Point(NamedTuple):
    name: str
    rows_a_second: float
    accuracy: float


def points(dataset: str) -> list[Point]:
    setfit = figure("SetFit's rows a second", dataset)
    ours = [
        Point(name, setfit * figure(f"{row}, times SetFit's speed", dataset), figure(row, dataset))
        for name, row in RUNS.items()
    ]
    return [*ours, Point("SetFit", setfit, figure("SetFit", dataset))]


def draw(context: Context) -> None:
    chart = Figure(figsize=(8.4, 3.7), layout="constrained")
    panels = chart.subplots(1, len(TITLES))
    # Each has a color, a marker and its label's offset.
    styles = [("#1f5fa8", "o", 9), ("#1f5fa8", "^", 9), ("#1f5fa8", "D", -9), ("#b4530a", "s", -9)]
    for panel, (dataset, title) in zip(panels, TITLES.items(), strict=True):
        for point, (color, marker, offset) in zip(points(dataset), styles, strict=True):
            panel.scatter(point.rows_a_second, point.accuracy, s=60, color=color, marker=marker, zorder=3)
            panel.annotate(
                f"{point.name}\n{point.accuracy:.1f}%, {point.rows_a_second:.0f} rows/s",
                (point.rows_a_second, point.accuracy),
                xytext=(0, offset),
                textcoords="offset points",
                ha="center",
                va="bottom" if offset > 0 else "top",
                color=color,
                fontsize=9,
            )
        panel.set(xscale="log", xlabel="Rows predicted a second (log scale)")
        panel.set_title(title, fontsize=11)
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.minorticks_off()
        panel.margins(x=0.3)
        middle = sum(panel.get_ylim()) / 2
        panel.set_ylim(middle - 9, middle + 9)  # one scale for both, on which noise doesn't look like a lead
        panel.grid(color="0.92")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="Accuracy, %")
    chart.supxlabel(NOTE, fontsize=8, color="0.35")
    path = context.scratch / CHART.name if context.smoke else CHART
    chart.savefig(path, dpi=150)
    print(f"wrote {path}")
