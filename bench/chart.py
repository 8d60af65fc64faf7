"""Draws each ratio as a bar, with its target."""

from collections.abc import Sequence
from pathlib import Path

from bench.turns import Score

MET, MISSED = "#2a7ab0", "#d9822b"


def draw(scores: Sequence[Score], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 0.24 * len(scores)), layout="constrained")
    axes = figure.subplots()
    works, ratios = [score.work for score in scores], [score.ratio for score in scores]
    colours = [MET if score.ratio >= score.target else MISSED for score in scores]
    axes.barh(works, ratios, color=colours)
    axes.scatter([score.target for score in scores], works, marker="|", c="black", label="target")
    for row, score in enumerate(scores):
        end = max(score.ratio, score.target)
        axes.annotate(f"  {score.ratio:.2f}", (end, row), va="center", fontsize=8)
    axes.axvline(1, color="grey", linewidth=0.5)
    axes.set(xlabel="the peer's time or memory over Tenside's", ylim=(len(scores) - 0.4, -0.6))
    axes.margins(x=0.08)
    axes.tick_params(labelsize=8)
    axes.legend(loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tenside"}):
        figure.savefig(path, metadata={"Date": None})
