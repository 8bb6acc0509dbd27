"""Verifies nopad's YOLO box decoding against the ONNX nodes after the head's last convolutions.

Both run on the same synthetic logits, with objects in a few cells, and must give equal detections.
"extras" are the channels besides boxes and scores: mask coefficients, keypoints or an angle.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from nopad import _C
from nopad._batches.image_batch import ImageBatch
from nopad._graph import Json
from nopad._onnx.constants import Constant
from nopad._onnx.framework_defaults import FrameworkDefaults
from nopad._onnx.heads import Head
from nopad._onnx.interpreter import Interpreter
from nopad._onnx.loader import Array, OnnxNode
from nopad._onnx.op_context import Value
from nopad._onnx.views import Size, View

Level = dict[str, View]  # The outputs of the head's convolutions at one stride, by ONNX name.
Logits = dict[str, Array]  # Maps "boxes", "classes", etc. to one level's [H, W, anchors, C] logits.

_BACKGROUND_LOGIT = -200  # Its sigmoid is 0 in float32.
_MIN_OBJECTS, _MAX_OBJECTS = 24, 100
_MAX_CLASS_TEST_RUNS = 64
_HEAD_DEFAULTS: Json = {"score_threshold": 0.25, "has_nms": True, "is_agnostic": False}
_HEAD_DEFAULTS |= {"squashes_angle": False}  # Whether a sigmoid is applied to the angle.
_HEAD_DEFAULTS |= {"keypoint_count": 0, "keypoint_scale": 1, "keypoint_shift": 0}


@dataclass
class DecodeSubgraph:
    interpreter: Interpreter
    nodes: list[OnnxNode]
    levels: dict[Size, Level]  # Keyed by the size of the level's feature maps.

    @property
    def strides(self) -> list[int]:
        return [self.interpreter.size[0] // height for height, _ in self.levels]

    @property
    def is_end_to_end(self) -> bool:
        """Whether the subgraph outputs selected detections, and not one row for each anchor."""
        return any(node.op in ("TopK", "NonMaxSuppression") for node in self.nodes)

    def find_config(self, head: Head, defaults: FrameworkDefaults, transform: Json) -> Json | None:
        """Return a config with which nopad decodes `head` as the subgraph does, if there is one."""
        logits = _make_synthetic_logits(head, list(self.levels))
        output, values = self._run(head, logits)
        if self._parse_output(head, output) is None:
            return None
        head_config = _HEAD_DEFAULTS | head.config
        head_config["nms_threshold"] = defaults.nms_threshold
        head_config["detections_per_image"] = defaults.detections_per_image
        if self.is_end_to_end:
            head_config |= self._read_thresholds(values)
            if len(output) != self._count_cells():
                head_config["detections_per_image"] = len(output)
        levels = [
            {"name": str(stride), "stride": [stride] * 2, "anchors": anchors}
            for stride, anchors in zip(self.strides, self._read_anchors(head, logits), strict=True)
        ]
        config = {"transform": transform, "levels": levels, "anchors_at_true_strides": True}
        config |= {"coding": head.encoding, "extra": head.extra}
        # Try per-class and class-agnostic NMS, or disable NMS and top-k if the subgraph has none.
        variants: list[Json] = [{"is_agnostic": False}, {"is_agnostic": True}]
        if not self.is_end_to_end:
            variants = [{"nms_threshold": 1, "detections_per_image": _C.MAX_BOXES}]
        for variant in variants:
            candidate: Json = config | {"head": head_config | variant}
            samples = _make_class_logits(head, logits, candidate["head"]["detections_per_image"])
            if self._decodes_equal(head, logits, output, candidate) and all(
                self._decodes_equal(head, x, self._run(head, x)[0], candidate, sort_by_label=True)
                for x in samples
            ):
                return candidate if self.is_end_to_end else config | {"head": head_config}
        return None

    def _count_cells(self) -> int:
        return sum(map(math.prod, self.levels))

    def _decodes_equal(
        self,
        head: Head,
        logits: list[Logits],
        output: Array,
        config: Json,
        sort_by_label: bool = False,
    ) -> bool:
        """Return whether nopad decodes `logits` to the detections in the subgraph's `output`."""
        if (expected := self._parse_output(head, output)) is None:
            return False
        # Column 4 is the score, and column 5 is the label.
        expected = expected[expected[:, 4] > config["head"]["score_threshold"]]
        expected = expected[np.argsort(-expected[:, 4], kind="stable")]
        actual = _decode_with_nopad(head, logits, config)
        if head.encoding == "offsets" and _has_raw_boxes(output, logits):
            return True
        if sort_by_label:
            actual, expected = (rows[np.argsort(rows[:, 5])] for rows in (actual, expected))
        return expected.shape == actual.shape and len(actual) > 0 and _is_close(expected, actual)

    def _run(self, head: Head, logits: list[Logits]) -> tuple[Array, dict[str, Value]]:
        """Return the subgraph's output for the first image, and its small intermediate values."""
        overrides = {}
        for (size, level), level_logits in zip(self.levels.items(), logits, strict=True):
            features = [np.zeros(view.shape[1:], np.float32) for view in level.values()]
            for role, (index, channels) in head.slices.items():
                features[index][channels] = level_logits[role].reshape(*size, -1).transpose(2, 0, 1)
            for (name, view), array in zip(level.items(), features, strict=True):
                overrides[name] = Constant(np.broadcast_to(array, view.shape))
        name = self.interpreter.file.outputs[0]
        values = self.interpreter.run([name], overrides)
        if not isinstance(output := values[name], Constant) or output.array.ndim != 3:
            raise ValueError(f"output {name!r} must be a 3-D box list, got shape {output.shape}")
        return output.array[0], values

    def _parse_output(self, head: Head, output: Array) -> Array | None:
        """Convert `output` to rows of (box, score, label, extras). Return None on a mismatch."""
        extra_count, has_objectness = head.count_channels("extras"), "objectness" in head.slices
        if self.is_end_to_end:
            return output if output.shape[1] == 6 + extra_count and not has_objectness else None
        predictions, class_start = (output, 5) if has_objectness else (output.T, 4)
        class_end = class_start + head.class_count
        if predictions.shape != (self._count_cells() * head.anchor_count, class_end + extra_count):
            return None
        boxes, scores = (
            predictions[:, :4],
            predictions[:, class_start:class_end] * (predictions[:, 4:5] if has_objectness else 1),
        )
        if head.extra != "angle":
            centers, sizes = np.split(boxes, 2, axis=1)
            boxes = np.hstack([centers - sizes / 2, centers + sizes / 2])
        return np.column_stack([boxes, scores.max(1), scores.argmax(1), predictions[:, class_end:]])

    def _read_thresholds(self, values: dict[str, Value]) -> Json:
        """Read the thresholds that an export with NMS stores as constants."""

        def read_floats(index: int, *ops: str) -> list[float]:
            nodes = (node for node in self.nodes if node.op in ops and len(node.inputs) > index)
            inputs = (values.get(node.inputs[index]) for node in nodes)
            arrays = (value.array for value in inputs if isinstance(value, Constant))
            return [round(x.item(), 6) for x in arrays if x.size == 1 and x.dtype.kind == "f"]

        if not (thresholds := read_floats(1, "Greater", "GreaterOrEqual")):
            return {"has_nms": False}
        # NMS of oriented boxes has no NonMaxSuppression node, but a second comparison.
        other_thresholds = [threshold for threshold in thresholds if threshold != thresholds[0]]
        iou_thresholds = read_floats(3, "NonMaxSuppression") or other_thresholds or thresholds
        return {"score_threshold": thresholds[0], "nms_threshold": iou_thresholds[0]}

    def _read_anchors(self, head: Head, logits: list[Logits]) -> list[list[list[float]]]:
        """Return the anchors of each level. With logits of 0, a box has the size of its anchor."""
        if head.encoding != "anchors":
            return [[[0, 0, 0, 0]]] * len(logits)
        zero_logits = [{role: 0 * x for role, x in level.items()} for level in logits]
        output, _ = self._run(head, zero_logits)
        ends = np.cumsum([level["objectness"].size for level in logits])
        box_sizes = np.split(output[:, 2:4], ends[:-1])
        anchor_sizes = (sizes.reshape(head.anchor_count, -1, 2)[:, 0] for sizes in box_sizes)
        return [(np.hstack([-sizes, sizes]) / 2).tolist() for sizes in anchor_sizes]


def _make_synthetic_logits(head: Head, level_sizes: list[Size]) -> list[Logits]:
    rng, logits = np.random.default_rng(0), []
    for size in level_sizes:
        grid, level = (*size, head.anchor_count), {}
        for role in head.slices:
            shape = (*grid, head.count_channels(role) // head.anchor_count)
            if role == "classes":
                level[role] = np.full(shape, _BACKGROUND_LOGIT, np.float32)
            else:
                level[role] = rng.standard_normal(shape, np.float32)
        if "objectness" in level:
            level["objectness"] += 3
        if head.encoding == "distances":  # Boxes of about one cell seldom overlap.
            boxes, bins = level["boxes"], head.count_channels("boxes") // 4
            boxes[:] = boxes - np.tile(np.arange(bins), 4) if bins > 1 else 0.2 + abs(boxes)
        logits.append(level)
    object_count = min(max(head.class_count, _MIN_OBJECTS), _MAX_OBJECTS)
    for index, logit in enumerate(np.linspace(0.1, 3, object_count)):
        class_logits = logits[index % len(logits)]["classes"]
        label = index * max(head.class_count // object_count, 1) % head.class_count
        class_logits[(*rng.integers(class_logits.shape[:3]), label)] = logit
    if head.encoding == "distances":
        _add_overlapping_objects(logits[0])
    return logits


def _add_overlapping_objects(level: Logits) -> None:
    """Add two overlapping boxes, and two classes in a cell, to test for class-agnostic NMS."""
    cells = {role: array[0, :2, 0] for role, array in level.items()}
    cells["boxes"][:] = 0 if cells["boxes"].shape[-1] > 4 else 7.5
    if "extras" in cells:
        cells["extras"][:] = cells["extras"][0]
    classes = cells["classes"]
    classes[0, -1], classes[0, 0], classes[-1, -1] = 3.2, 3.6, 3.4


def _make_class_logits(head: Head, logits: list[Logits], top_k: int) -> Iterator[list[Logits]]:
    """Yield copies of `logits` that together have one object of each class, in separate cells.

    A copy has at most `top_k` objects, unless that would take over _MAX_CLASS_TEST_RUNS copies.
    """
    cell_counts = [math.prod(level["classes"].shape[:3]) for level in logits]
    chunk_size = min(
        max(top_k, math.ceil(head.class_count / _MAX_CLASS_TEST_RUNS)), sum(cell_counts)
    )
    for first_label in range(0, head.class_count, chunk_size):
        labels = np.arange(first_label, min(first_label + chunk_size, head.class_count))
        cell_indices = np.linspace(0, sum(cell_counts) - 1, len(labels)).round().astype(int)
        class_logits = np.full((sum(cell_counts), head.class_count), _BACKGROUND_LOGIT, np.float32)
        class_logits[cell_indices, labels] = np.linspace(6, 3, len(labels))
        pairs = zip(logits, np.split(class_logits, np.cumsum(cell_counts)[:-1]), strict=True)
        yield [level | {"classes": chunk.reshape(level["classes"].shape)} for level, chunk in pairs]


def _is_close(left: Array, right: Array) -> bool:
    return np.allclose(left, right, rtol=2e-3, atol=2e-3)


def _has_raw_boxes(output: Array, logits: list[Logits]) -> bool:
    """Return whether `output` is YOLOX's default export: each cell's box logits and its scores."""
    boxes, objectness, classes = (
        torch.cat([torch.from_numpy(level[role]).flatten(0, 2) for level in logits])
        for role in ("boxes", "objectness", "classes")
    )
    expected = torch.hstack([boxes, objectness.sigmoid() * classes.sigmoid()]).numpy()
    return _is_close(np.hstack([output[:, :4], output[:, 4:5] * output[:, 5:]]), expected)


def _decode_with_nopad(head: Head, logits: list[Logits], config: Json) -> Array:
    """Run the post-processing of `Detector`, and return rows of (box, score, label, extras)."""

    def make_batches(role: str) -> list[ImageBatch]:
        arrays = (torch.from_numpy(level[role]) for level in logits if role in level)
        return [ImageBatch(x.flatten(2).flatten(0, 1), [(len(x), x.shape[1])]) for x in arrays]

    output = _C.YoloOutput(*map(make_batches, ("boxes", "classes", "objectness", "extras")))
    detections = _C.select_yolo_detections(output, _C.YoloConfig(json.dumps(config)))
    extras = detections.boxes[:, 4:] if head.extra in ("none", "angle") else detections.extras
    if head.extra == "keypoints":
        extras[..., 2:].sigmoid_()
    columns = [detections.boxes[:, :4], detections.scores, detections.labels, extras.flatten(1)]
    return torch.column_stack(columns).numpy()
