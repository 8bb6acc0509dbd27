"""Quantizes OpenVINO models to int8 with NNCF."""

import os
from collections.abc import Callable
from pathlib import Path

from small_baselines import CORE, Array

# This import follows that of small_baselines, which disables OpenVINO's telemetry.
import openvino  # isort: skip

CALIBRATION_IMAGE_COUNT = 300


def quantize_model(
    onnx_path: Path,
    preprocess: Callable[[Path], Array],
    cache_path: Path,
    is_transformer: bool = False,
) -> openvino.Model:
    """Calibrate on COCO training images, unless `cache_path` contains the result already."""
    if not cache_path.exists():
        import nncf
        from pycocotools.coco import COCO

        directory = Path(os.environ["NOPAD_DATA"], "coco")
        entries = [*COCO(directory / "instances_train.json").imgs.values()][
            :CALIBRATION_IMAGE_COUNT
        ]
        dataset = nncf.Dataset(
            [directory / "images" / entry["file_name"] for entry in entries], preprocess
        )
        model = openvino.convert_model(onnx_path)
        result = nncf.quantize(
            model,
            dataset,
            preset=nncf.QuantizationPreset.MIXED,
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
            subset_size=CALIBRATION_IMAGE_COUNT,
            ignored_scope=nncf.IgnoredScope(names=_list_decode_nodes(model), validate=False),
        )
        openvino.save_model(result, cache_path, compress_to_fp16=False)
    return CORE.read_model(cache_path)


def _list_decode_nodes(model: openvino.Model) -> list[str]:
    """List the nodes that Ultralytics keeps in float: sigmoids, and all after the last layers."""
    feeds_layer, decode_nodes = set(), []
    for node in reversed(model.get_ordered_ops()):
        name, op_type = node.get_friendly_name(), node.get_type_name()
        is_layer = op_type in ("Convolution", "MatMul") and "dfl" not in name
        if is_layer or name in feeds_layer:
            feeds_layer |= {value.get_node().get_friendly_name() for value in node.input_values()}
        if op_type == "Sigmoid" or not (is_layer or name in feeds_layer):
            decode_nodes.append(name)
    return decode_nodes
