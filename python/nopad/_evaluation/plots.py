"""Plots the curves of a report as SVG."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nopad._evaluation.error_analysis import THRESHOLDS
from nopad._evaluation.metrics import Evaluation

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def assign_curve_colors(evaluation: Evaluation) -> dict[int, str]:
    """Color the classes with the lowest AP50. The legend is HTML: matplotlib would parse "$"."""
    labels_by_ap50 = sorted(evaluation.curves, key=lambda label: evaluation.curves[label].mean())
    return dict(zip(labels_by_ap50, _COLORS, strict=False))


def plot_pr_curves(evaluation: Evaluation) -> str:
    def plot(axes: "Axes") -> None:
        recalls, colors = np.linspace(0, 1, 101), assign_curve_colors(evaluation)
        for label, curve in evaluation.curves.items():
            if label in colors:
                axes.plot(recalls, curve, color=colors[label], zorder=3, linewidth=1.6)
            else:
                axes.plot(recalls, curve, color="#cccccc", zorder=2, linewidth=0.8)
        if len(evaluation.curves) > 1:
            axes.plot(recalls, np.mean(list(evaluation.curves.values()), 0), "k--", zorder=4)
        axes.set(xlabel="Recall", ylabel="Precision")

    return _render_svg(plot)


def plot_threshold_curves(evaluation: Evaluation) -> str:
    def plot(axes: "Axes") -> None:
        curve = evaluation.pr_curve
        lines = {
            "Precision": np.where(curve.detection_counts, curve.precision, np.nan),
            "Recall": curve.recall,
            "F1": curve.f1,
        }
        for (name, values), color in zip(lines.items(), _COLORS, strict=False):
            axes.plot(THRESHOLDS, values, color=color, label=name)
        if evaluation.threshold is not None:
            axes.axvline(evaluation.threshold, color="black", linestyle=":", label="Best F1")
        axes.set(xlabel="Threshold")
        axes.legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1))

    return _render_svg(plot)


def plot_history(rows: Sequence[Mapping[str, float]], keys: Sequence[str], title: str) -> str:
    def plot(axes: "Axes") -> None:
        epochs = [row["epoch"] for row in rows]
        for key, color in zip(keys, _COLORS, strict=False):
            values = [row.get(key, np.nan) for row in rows]
            axes.plot(epochs, values, ".-", color=color, label=key.replace("_", " "))
        axes.autoscale()
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.set(xlabel="Epoch", ylabel=title, ylim=(0, None))
        if len(keys) > 1:
            axes.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))

    return _render_svg(plot, title)


def _render_svg(plot: Callable[["Axes"], None], salt: str = "") -> str:
    from matplotlib import rc_context  # slow to import
    from matplotlib.figure import Figure

    salt = plot.__qualname__ + salt  # keeps the SVG ids of the plots in one page distinct
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": salt, "text.usetex": False}):
        figure = Figure((5.2, 3.6))
        axes = figure.add_axes((0.12, 0.14, 0.84, 0.75), xlim=(0, 1), ylim=(0, 1.02))
        axes.grid(color="#eeeeee")
        axes.spines[["top", "right"]].set_visible(False)
        plot(axes)
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text := io.StringIO(), format="svg", metadata=metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]
