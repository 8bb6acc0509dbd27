"""Imports a YOLO model up to its head's last convolutions. nopad decodes the boxes itself."""

from dataclasses import dataclass

from torch import Tensor

from nopad._graph import Graph, Json
from nopad._onnx.decode_verification import DecodeSubgraph, Level
from nopad._onnx.framework_defaults import FrameworkDefaults, get_framework_defaults
from nopad._onnx.heads import Head, find_candidate_heads, find_head_convs
from nopad._onnx.interpreter import Interpreter
from nopad._onnx.loader import MAX_IMAGE_SIZE, OnnxFile
from nopad._onnx.metadata import Metadata
from nopad._onnx.preprocessing import infer_input_convention
from nopad._onnx.size_dependence import find_size_dependence
from nopad._onnx.views import Size

_MIN_SIZE_MULTIPLE = 32
_LETTERBOX_PAD_VALUE = 114 / 255


class UnknownHeadError(ValueError):
    """The file is not a supported detector, but may still run as a `Network`."""


@dataclass
class ImportedDetector:
    config: Json
    graph: Graph
    weights: dict[str, Tensor]
    class_count: int
    assumptions: list[str]  # The settings that were guessed, such as "channel_order".
    size_dependence: str | None  # Why the model runs only at its exported size, or None.


def import_detector(file: OnnxFile, metadata: Metadata) -> ImportedDetector:
    interpreter = Interpreter(file, metadata.size)
    decoder = _find_decode_subgraph(interpreter)
    head, config = _identify_head(decoder, metadata)
    outputs = [
        (role, interpreter.graph.materialize(list(level.values())[index].take(1, channels)))
        for role, (index, channels) in head.slices.items()
        for level in decoder.levels.values()
    ]
    if head.extra == "mask":
        (prototypes,) = interpreter.lower(file.outputs[1:])
        outputs.append(("prototypes", interpreter.graph.materialize(prototypes)))
    graph, weights = interpreter.graph.extract_subgraph(outputs)

    defaults = get_framework_defaults(head.encoding, metadata.version)
    is_ultralytics = head.encoding == "distances" and metadata.version is not None
    convention = infer_input_convention(interpreter, defaults, is_framework_known=is_ultralytics)
    transform = config["transform"]
    transform["std"] = [1 / convention.max_value] * interpreter.channel_count
    transform["channel_order"] = convention.channel_order
    if defaults.white_level:
        transform["white"] = defaults.white_level
    if size_dependence := find_size_dependence(interpreter, [node for _, node in outputs]):
        transform["canvas_size"] = transform["fits_in"]  # Pad every image to the exported size.
    config["validation"] = defaults.make_validation_config()
    if decoder.is_end_to_end and config["head"]["has_nms"]:  # Validation uses the file's NMS too.
        nms = {key: config["head"][key] for key in ("nms_threshold", "detections_per_image")}
        config["validation"] |= nms | {"is_multi_label": False}
    if head.extra == "mask":
        config["mask_crop"] = defaults.mask_crop
        config["ignores_border_masks"] = defaults.ignores_border_masks
    return ImportedDetector(
        config, graph, weights, head.class_count, convention.assumptions, size_dependence
    )


def _make_unknown_head_error(file: OnnxFile, reason: str) -> UnknownHeadError:
    last_node = file.producers.get(file.outputs[0], "the input")
    return UnknownHeadError(
        f"the head that ends in {last_node} is unknown or edited: {reason}. nopad supports the "
        "unmodified heads of YOLOv5, YOLOX and Ultralytics' YOLOv8 to YOLO26"
    )


def _find_decode_subgraph(interpreter: Interpreter) -> DecodeSubgraph:
    conv_outputs, nodes = find_head_convs(interpreter.file)
    if any(node.op == "Gemm" for node in nodes) and _has_single_matrix_output(interpreter):
        raise UnknownHeadError("the model is a classifier, not a detector")
    levels: dict[Size, Level] = {}
    for name, view in zip(conv_outputs, interpreter.lower(conv_outputs), strict=True):
        levels.setdefault(view.size, {})[name] = view
    channel_counts = {
        tuple(len(view.channels) for view in level.values()) for level in levels.values()
    }
    if len(channel_counts) != 1:
        reason = f"expected equal channel counts at all levels, got {sorted(channel_counts)}"
        raise _make_unknown_head_error(interpreter.file, reason)
    height, width = interpreter.size
    if any(height % h or width % w or height // h != width // w for h, w in levels):
        reason = f"each level size in {list(levels)} must be {interpreter.size} / an integer stride"
        raise _make_unknown_head_error(interpreter.file, reason)
    return DecodeSubgraph(interpreter, nodes, levels)


def _has_single_matrix_output(interpreter: Interpreter) -> bool:
    names = interpreter.file.outputs
    try:
        return len(names) == 1 and len(interpreter.lower(names)[0].shape) == 2
    except ValueError:
        return False


def _count_prototypes(interpreter: Interpreter) -> int:
    names = interpreter.file.outputs
    # Older exports of YOLOv5 also output the raw 5-D predictions of each level.
    views = [view for view in interpreter.lower(names[1:]) if len(view.shape) != 5]
    if not views:
        return 0
    if len(names) > 2:
        raise ValueError(f"expected at most 2 outputs, got {len(names)}")
    views[0].check_nchw()
    return views[0].shape[1]


def _identify_head(decoder: DecodeSubgraph, metadata: Metadata) -> tuple[Head, Json]:
    first_level = next(iter(decoder.levels.values()))
    channel_counts = [len(view.channels) for view in first_level.values()]
    reason = f"no known head has convolutions with {channel_counts} output channels"
    try:
        for head in find_candidate_heads(
            channel_counts, metadata, _count_prototypes(decoder.interpreter)
        ):
            defaults = get_framework_defaults(head.encoding, metadata.version)
            if config := decoder.find_config(head, defaults, _make_transform(decoder, defaults)):
                return head, config
            reason = "the box decoding matches no known head"
    except ValueError as error:
        reason = str(error)
    raise _make_unknown_head_error(decoder.interpreter.file, reason)


def _make_transform(decoder: DecodeSubgraph, defaults: FrameworkDefaults) -> Json:
    interpreter = decoder.interpreter
    height, width = interpreter.size
    shapes = (node.shape for node in interpreter.graph.nodes if node.is_ragged)
    min_height = min(shape[2] for shape in shapes if shape[3] > 1)
    max_stride = max(_MIN_SIZE_MULTIPLE, height // min_height, *decoder.strides)
    return {
        "min_sizes": [MAX_IMAGE_SIZE],
        "max_size": max(height, width),
        "fits_in": [height, width],  # The letterbox size.
        "fixed_size": [],
        "resize_in_training": True,
        "mean": [0] * interpreter.channel_count,
        "std": [1] * interpreter.channel_count,
        "size_divisible": max_stride,
        "max_size_multiple": max_stride if defaults.rounds_sizes else 1,
        "rounds_sides": defaults.rounds_sizes,
        "is_centred": defaults.is_centered,
        "border": _LETTERBOX_PAD_VALUE,
    }
