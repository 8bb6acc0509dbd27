"""Renders an evaluation as a self-contained HTML page, and as CSV."""

import csv
import io
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from PIL import Image

from nopad._evaluation import plots
from nopad._evaluation.coco_eval import Metrics
from nopad._evaluation.error_analysis import compute_confusion_matrix
from nopad._evaluation.metrics import Evaluation
from nopad._images.files import encode_jpeg, read_image_hwc

REPORT_PREFIX = "<!doctype html>\n<!-- A report of nopad. -->\n"

_HISTORY_MARKER = "<!-- epochs -->"  # `update_history` inserts its plots between two of these
_WORST_IMAGE_COUNT, _THUMBNAIL_SIZE, _MAX_MATRIX_CLASSES = 12, 720, 24
_TWO_COLUMN_GRID = '<div class="cards" style="--min-width: 340px; --fill: auto-fit">'
_COLUMNS = ("objects", "AP", "AP50", "mask_AP", "keypoint_AP", "precision", "recall", "F1")

_HEAD = """<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>nopad report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h2 { margin: 1.6em 0 .3em } p, figcaption { overflow-wrap: anywhere } .wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .25em .8em; text-align: right; border-bottom: 1px solid #e4e4e4 }
th:first-child { text-align: left } tbody th { font-weight: normal; min-width: 7em }
.matrix { font-size: 13px } .matrix td { text-align: center; min-width: 1.6em; padding: .25em .3em }
.matrix thead th + th { writing-mode: vertical-rl; rotate: 180deg; text-align: left; font-weight: normal; padding: .4em .2em; border: 0 }
.cards { display: grid; grid-template-columns: repeat(var(--fill, auto-fill), minmax(var(--min-width), 1fr)); gap: 1.2em }
figure { margin: 0 } figure svg { width: 100%; height: auto; max-height: 420px } figcaption { font-size: 13px }
rect.box { fill: transparent; stroke: currentColor; stroke-width: 2.5; vector-effect: non-scaling-stroke }
.tp { color: #009e73 } .fn { color: #d55e00 } .fp { color: #0072b2 }
rect.tp { stroke-width: 1.2 } rect.fn { stroke-dasharray: 7 3 }
</style>
"""  # noqa: E501


def render_report(evaluation: Evaluation, title: str) -> bytes:
    dataset, metrics = evaluation.dataset, evaluation.to_json()
    keys = [key for key in evaluation.means if key.endswith(("AP", "AP50", "AP75"))]
    summary = {key: metrics[key] for key in (*keys, "precision", "recall", "F1")}
    threshold_note = "No detection is correct at any threshold."
    if evaluation.threshold is not None:
        threshold_note = (
            f"The threshold with the best F1 is <b>{evaluation.threshold:g}</b>. Precision, "
            "recall, the matrix and the images are for that threshold, and boxes at an IoU of 0.5."
        )
    sections = [
        f"<h1>{escape(title)}</h1>",
        f"<p>On {len(dataset.images)} images of {escape(str(dataset.source))}, "
        f"with {evaluation.pr_curve.object_count} objects. {threshold_note}</p>",
        _render_table("", [("All classes", summary)]),
        _HISTORY_MARKER * 2,
        _render_size_table(evaluation),
        "<h2>Classes, weakest first</h2>",
        _render_table("Class", list_class_metrics(evaluation)),
        _render_curves(evaluation),
        _render_confusion_matrix(evaluation),
        _render_worst_images(evaluation),
    ]
    page = REPORT_PREFIX + _HEAD + "\n".join(sections) + "\n</html>\n"
    return page.encode(errors="backslashreplace")


def update_history(page: bytes, rows: Sequence[Mapping[str, float]]) -> bytes:
    """Replace the training curves in `page` with the loss and AP of `rows`."""
    figures = []
    for title, suffixes in (("Loss", "loss"), ("AP", ("AP", "AP50"))):
        if keys := [key for key in rows[-1] if key.endswith(suffixes)]:
            figures.append(f"<figure>{plots.plot_history(rows, keys, title)}</figure>")
    section = f"<h2>Training</h2>{_TWO_COLUMN_GRID}{''.join(figures)}</div>"
    mark = re.escape(_HISTORY_MARKER.encode())
    return re.sub(b"(?s)(?<=%b).*(?=%b)" % (mark, mark), lambda _: section.encode(), page, count=1)


def _render_size_table(evaluation: Evaluation) -> str:
    sizes = {"small": "Under 32 x 32", "medium": "In between", "large": "Over 96 x 96"}
    keys = [key for key in evaluation.means if key.endswith("AP")]
    rows = (
        (name, {key: evaluation.means.get(f"{key}_{size}") for key in keys})
        for size, name in sizes.items()
    )
    return "<h2>Object sizes</h2>" + _render_table("Area in pixels", rows)


def list_class_metrics(evaluation: Evaluation) -> list[tuple[str, Metrics]]:
    """Return the main metrics, by ascending AP, of each class with an object or a detection."""
    rows = sorted(evaluation.classes.items(), key=lambda row: (row[1]["AP"] is None, row[1]["AP"]))
    return [
        (evaluation.names[label], {key: row[key] for key in (*_COLUMNS, "threshold") if key in row})
        for label, row in rows
        if row["objects"] or row["precision"] is not None
    ]


def format_metric(value: float | None) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.3f}"


def encode_csv(rows: Sequence[Mapping[str, object]]) -> bytes:
    def escape_formula(value: object) -> object:
        """Keep a spreadsheet from evaluating a class name as a formula."""
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    columns = dict.fromkeys(key for row in rows for key in row)
    writer = csv.DictWriter(text := io.StringIO(), columns)
    writer.writeheader()
    writer.writerows({key: escape_formula(value) for key, value in row.items()} for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _render_table(title: str, rows: Iterable[tuple[str, Metrics]]) -> str:
    head = body = ""
    for name, row in rows:
        head = "".join(f"<th>{key}" for key in row).replace("threshold", "best threshold")
        cells = "".join(f"<td>{format_metric(value)}" for value in row.values())
        body += f"<tr><th>{escape(name)}{cells}"
    head = head.replace("_", " ")
    return f'<div class="wide"><table><thead><tr><th>{title}{head}<tbody>{body}</table></div>'


def _render_curves(evaluation: Evaluation) -> str:
    legend_entries = [
        f'<span style="color: {color}">&#9632;</span>&nbsp;{escape(evaluation.names[label])}'
        for label, color in plots.assign_curve_colors(evaluation).items()
    ]
    others_note = " Other classes are gray." if len(evaluation.curves) > len(legend_entries) else ""
    mean_note = " The mean is dashed." if len(evaluation.curves) > 1 else ""
    return (
        f"<h2>Curves</h2>{_TWO_COLUMN_GRID}"
        f"<figure>{plots.plot_pr_curves(evaluation)}"
        f"<figcaption>{' '.join(legend_entries)}.{others_note}{mean_note}</figcaption></figure>"
        f"<figure>{plots.plot_threshold_curves(evaluation)}"
        "<figcaption>Over all objects.</figcaption></figure></div>"
    )


def _render_confusion_matrix(evaluation: Evaluation) -> str:
    counts = compute_confusion_matrix(evaluation.images)
    error_counts: Counter[int] = Counter()
    totals: Counter[int | None] = Counter()
    for (true_label, predicted_label), count in counts.items():
        totals[true_label] += count
        for label in (true_label, predicted_label):
            if label is not None:
                error_counts[label] += count if true_label != predicted_label else 0
    shown = sorted(label for label, _ in error_counts.most_common(_MAX_MATRIX_CLASSES))
    names: dict[int | None, str] = {label: escape(evaluation.names[label]) for label in shown}
    names[None] = "<i>background</i>"

    def render_cell(true_label: int | None, predicted_label: int | None) -> str:
        if not (count := counts[true_label, predicted_label]):
            return "<td>"
        color = "0, 158, 115" if true_label == predicted_label else "213, 94, 0"
        opacity = 0.1 + 0.5 * count / totals[true_label]
        return f'<td style="background: rgba({color}, {opacity:.2f})">{count}'

    rows = (
        f"<tr><th>{name}" + "".join(render_cell(true_label, label) for label in names)
        for true_label, name in names.items()
    )
    note = f" These are the {len(shown)} classes with the most errors."
    return (
        "<h2>Confusion matrix</h2><p>Rows are true classes, and columns are predicted classes."
        f"{note if len(error_counts) > len(shown) else ''}</p>"
        f'<div class="wide"><table class="matrix"><thead><tr><th><th>{"<th>".join(names.values())}'
        f"<tbody>{''.join(rows)}</table></div>"
    )


def _render_worst_images(evaluation: Evaluation) -> str:
    error_counts = {
        index: matches.error_count for index, matches in sorted(evaluation.images.items())
    }
    worst = Counter(error_counts).most_common(_WORST_IMAGE_COUNT)
    cards = [_render_image(evaluation, index) for index, count in worst if count]
    legend = (
        '<b class="fn">False negatives</b> are dashed, <b class="fp">false positives</b> thick, '
        'and <b class="tp">true positives</b> thin. Point at a box for its class and score.'
    )
    return (
        f"<h2>Worst images</h2><p>{legend if cards else 'No image has an error.'}</p>"
        f'<div class="cards" style="--min-width: 300px">{"".join(cards)}</div>'
    )


def _render_image(evaluation: Evaluation, index: int) -> str:
    image, matches = evaluation.dataset.images[index], evaluation.images[index]
    thumbnail = Image.fromarray(read_image_hwc(image.file).numpy())
    thumbnail.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    height, width = image.size

    boxes, caption = "", escape(image.file.name)
    for css_class, title, records in (
        ("tp", None, matches.true_positives),
        ("fp", "False positives:", matches.false_positives),
        ("fn", "False negatives:", matches.false_negatives),
    ):
        names = [escape(evaluation.names[record["category_id"]]) for record in records]
        for name, record in zip(names, records, strict=True):
            x, y, w, h = (f"{value:.1f}" for value in record["bbox"])
            score = f" {record['score']:.2f}" if "score" in record else ""
            boxes += f'<rect class="box {css_class}" x="{x}" y="{y}" width="{w}" height="{h}">'
            boxes += f"<title>{name}{score}</title></rect>"
        if title and records:
            counts = (f"{count} &times; {name}" for name, count in Counter(names).most_common())
            caption += f'<br><b class="{css_class}">{title}</b> {", ".join(counts)}'
    return (
        f'<figure><svg viewBox="0 0 {width} {height}" role="img">'
        f'<image width="{width}" height="{height}" '
        f'href="data:image/jpeg;base64,{b64encode(encode_jpeg(thumbnail)).decode()}"/>'
        f"{boxes}</svg><figcaption>{caption}</figcaption></figure>"
    )
