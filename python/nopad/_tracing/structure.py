"""Converts between a module's nested output and a graph's flat output list, like a pytree."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from nopad._batches.head_output import RaggedHeadOutput
from nopad._batches.image_batch import ImageBatch
from nopad._graph import Json

GraphValue = ImageBatch | Tensor


def flatten(output: object, name: str = "") -> tuple[list[tuple[str, GraphValue]], Json | None]:
    """Return the leaves of `output`, each named by its outermost dict key, and their structure.

    A structure is None for a leaf, {"dict": {key: ...}}, {"list": [...]}, {"tuple": [...]}, or
    {"levels": count, "columns": values_per_anchor} for a `RaggedHeadOutput`.
    """
    structure: Json
    if isinstance(output, GraphValue):
        return [(name, output)], None
    if isinstance(output, RaggedHeadOutput):
        structure = {"levels": len(output.levels), "columns": output.values_per_anchor}
        return [(name, level) for level in output.levels], structure
    if isinstance(output, Mapping) and all(isinstance(key, str) for key in output):
        children = [flatten(value, name or key) for key, value in output.items()]
        structure = {"dict": {key: child for key, (_, child) in zip(output, children, strict=True)}}
    elif isinstance(output, list | tuple):
        children = [flatten(value, name) for value in output]
        container = "list" if isinstance(output, list) else "tuple"
        structure = {container: [child for _, child in children]}
    else:
        raise NotImplementedError(f"a graph cannot return {type(output).__name__}")
    return [leaf for leaves, _ in children for leaf in leaves], structure


def unflatten(leaves: Iterator[Any], structure: Json | None) -> Any:
    if structure is None:
        return next(leaves)
    if "levels" in structure:
        levels = [next(leaves).permute(0, 2, 3, 1) for _ in range(structure["levels"])]
        return torch.cat([x.reshape(x.shape[0], -1, structure["columns"]) for x in levels], 1)
    ((container, children),) = structure.items()
    if container == "dict":
        return OrderedDict((key, unflatten(leaves, child)) for key, child in children.items())
    values = [unflatten(leaves, child) for child in children]
    return values if container == "list" else tuple(values)
