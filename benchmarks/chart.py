"""Draws the README's speed chart."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# The legend label and the color of each implementation.
_SERIES = {
    "fast": ("nopad, fast", "#56b4e9"),
    "exact": ("nopad, exact", "#0072b2"),
    "OpenVINO, float32": ("OpenVINO, float32", "#555555"),
    "ONNX Runtime": ("ONNX Runtime", "#999999"),
    "ncnn": ("ncnn", "#cccccc"),
}


def draw_speed_chart(milliseconds: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """Write a grouped bar chart of `milliseconds[model][implementation]` to `path`."""
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    axes = figure.add_subplot()
    for series_index, (key, (label, color)) in enumerate(_SERIES.items()):
        heights = {i: times[key] for i, times in enumerate(milliseconds.values()) if key in times}
        positions = [i + (series_index - 2) * 0.17 for i in heights]
        container = axes.bar(positions, list(heights.values()), 0.16, color=color, label=label)
        axes.bar_label(container, fmt="%.0f", fontsize=8)
    axes.set_xticks(range(len(milliseconds)), list(milliseconds))
    axes.set_ylabel("Milliseconds for one image")
    axes.legend(frameon=False, loc="upper left")
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
