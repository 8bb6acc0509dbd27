"""Finds the last convolutions of a detection head, and the YOLO head types that they match."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import permutations

import numpy as np

from nopad._graph import Json
from nopad._onnx.loader import Array, OnnxFile, OnnxNode
from nopad._onnx.metadata import Metadata

# Maps a role ("boxes", "objectness", "classes" or "extras") to (conv index, channel indices).
ChannelSlices = dict[str, tuple[int, Array]]

_MAX_ANCHORS = 9


@dataclass
class Head:
    encoding: str  # The box encoding: "anchors" (YOLOv5), "offsets" (YOLOX) or "distances" (v8+).
    slices: ChannelSlices
    anchor_count: int = 1
    extra: str = "none"  # The output besides boxes: "none", "mask", "keypoints" or "angle".
    config: Json = field(default_factory=dict)

    @property
    def class_count(self) -> int:
        return self.count_channels("classes") // self.anchor_count

    def count_channels(self, role: str) -> int:
        return len(self.slices[role][1]) if role in self.slices else 0


def find_head_convs(file: OnnxFile) -> tuple[list[str], list[OnnxNode]]:
    """Return the outputs of the last convolutions before output 0, and the nodes after them."""
    visited, decode_nodes = set(), set()
    conv_outputs, stack = [], [file.outputs[0]]
    while stack:
        if (name := stack.pop()) in visited or name not in file.producers:
            continue
        visited.add(name)
        node = file.producers[name]
        if node.op == "Conv" and not _is_dfl_conv(file, node):
            conv_outputs.append(name)
            continue
        decode_nodes.add(node)
        if node.op != "Shape":
            stack += reversed(node.inputs)
    return conv_outputs, [node for node in file.nodes if node in decode_nodes]


def _is_dfl_conv(file: OnnxFile, conv: OnnxNode) -> bool:
    """Return whether `conv` takes the expectation over softmaxed bins (distribution focal loss)."""
    node: OnnxNode | None = conv
    while node and node.inputs and (node is conv or node.op in ("Cast", "Transpose", "Reshape")):
        node = file.producers.get(node.inputs[0])
    return bool(node and node.op == "Softmax")


def find_candidate_heads(counts: list[int], metadata: Metadata, prototype_count: int) -> list[Head]:
    """Return the heads whose convolutions have `counts[i]` output channels at each level."""
    heads = [
        head
        for head in _enumerate_heads(counts)
        if metadata.extra in (None, head.extra)
        and prototype_count == (head.count_channels("extras") if head.extra == "mask" else 0)
        and (
            head.extra != "keypoints"
            or metadata.keypoint_count in (0, head.config["keypoint_count"])
        )
    ]
    # The number of names is only a hint: an exporter can write placeholders for 999 classes.
    return sorted(heads, key=lambda head: head.class_count != len(metadata.names))


def _enumerate_heads(counts: list[int]) -> Iterator[Head]:
    # YOLOv5 has one convolution, with a box, an objectness and the classes for each anchor.
    roles = ["boxes", "objectness", "classes"]
    for anchor_count in range(1, _MAX_ANCHORS + 1):
        if len(counts) == 1 and counts[0] % anchor_count == 0 and counts[0] // anchor_count > 5:
            columns = np.split(np.arange(counts[0]).reshape(anchor_count, -1), [4, 5], axis=1)
            slices = {role: (0, x.ravel()) for role, x in zip(roles, columns, strict=True)}
            yield Head("anchors", slices, anchor_count)
    # YOLOX has one convolution for each role.
    for head in _permute_roles("offsets", roles, counts):
        if head.count_channels("boxes") == 4 and head.count_channels("objectness") == 1:
            yield head
    # Ultralytics' heads, from YOLOv8 on, have no objectness.
    roles = ["boxes", "classes", "extras"] if len(counts) > 2 else ["boxes", "classes"]
    for head in _permute_roles("distances", roles, counts):
        if head.count_channels("boxes") % 4 == 0:
            for extra, config in _enumerate_extras(head.count_channels("extras")):
                yield replace(head, extra=extra, config=config)


def _permute_roles(encoding: str, roles: list[str], counts: list[int]) -> Iterator[Head]:
    """Yield a head for each way to assign one of `roles` to each convolution."""
    if len(counts) == len(roles):
        for convs in permutations(enumerate(map(np.arange, counts))):
            yield Head(encoding, dict(zip(roles, convs, strict=True)))


def _enumerate_extras(channel_count: int) -> Iterator[tuple[str, Json]]:
    """Yield each possible (`Head.extra`, config). YOLO26 uses the second of each pair."""
    yield "mask" if channel_count else "none", {}
    if channel_count == 1:
        yield "angle", {"squashes_angle": True}
        yield "angle", {"squashes_angle": False}
    for values_per_keypoint in (3, 2):
        count, remainder = divmod(channel_count, values_per_keypoint)
        if count and not remainder:
            yield "keypoints", {"keypoint_count": count, "keypoint_scale": 2, "keypoint_shift": 0}
            yield "keypoints", {"keypoint_count": count, "keypoint_scale": 1, "keypoint_shift": 0.5}
