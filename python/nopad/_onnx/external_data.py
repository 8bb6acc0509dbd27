"""Reads the tensors that an ONNX file stores as external data.

onnx's loader rejects symbolic and hard links, and reads the entire data file for any tensor size.
"""

import math
from pathlib import Path

import onnx


def list_external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    attributes = (attribute.t for node in model.graph.node for attribute in node.attribute)
    tensors = (*model.graph.initializer, *attributes)
    return list(filter(onnx.external_data_helper.uses_external_data, tensors))


def count_bytes(tensor: onnx.TensorProto) -> int:
    if min(tensor.dims, default=0) < 0:
        raise ValueError(f"tensor {tensor.name!r} has a negative dimension: {list(tensor.dims)}")
    item_size = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return int(item_size * math.prod(tensor.dims))


def load_external_tensor(tensor: onnx.TensorProto, model_path: Path) -> None:
    info, byte_count = onnx.external_data_helper.ExternalDataInfo(tensor), count_bytes(tensor)
    context = f"tensor {tensor.name!r}: the external data {info.location!r}"
    data_path = (model_path.parent / info.location).resolve()
    directories = _list_data_directories(model_path)
    if Path(info.location).is_absolute() or not any(map(data_path.is_relative_to, directories)):
        raise ValueError(f"{context} is outside the model's directory")
    if not data_path.is_file():
        raise ValueError(f"{context} is missing: put that file next to the model")
    if info.length not in (None, byte_count):
        raise ValueError(f"{context} must have a length of {byte_count}, got {info.length}")
    if (info.offset or 0) + byte_count > data_path.stat().st_size:
        raise ValueError(f"{context} is truncated")
    with data_path.open("rb") as file:
        file.seek(info.offset or 0)
        tensor.raw_data = file.read(byte_count)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _list_data_directories(model_path: Path) -> list[Path]:
    """Return the directories that may contain a data file, after all links are resolved.

    In Hugging Face's cache, the model and its data are links into the `blobs` directory of their
    repository. Either may in turn link to the `blobs` directory that all repositories share.
    """
    directory = model_path.parent.resolve()
    if not model_path.is_symlink():
        return [directory]
    blob_directories = (ancestor / "blobs" for ancestor in directory.parents)
    return [directory, model_path.resolve().parent, *blob_directories]
