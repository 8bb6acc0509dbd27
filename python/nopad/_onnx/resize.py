"""Lowers Resize, with the semantics of ONNX Runtime."""

import numpy as np

from nopad._graph import Json
from nopad._onnx.constants import Constant, encode_origin
from nopad._onnx.loader import Array, normalize_axis
from nopad._onnx.op_context import OpContext, lowers
from nopad._onnx.views import View

_POWERS_OF_TWO = {1, 2, 4, 8, 16, 32, 64}


@lowers("Resize")
def _lower_resize(ctx: OpContext) -> View:
    input_node, shape = ctx.materialize_nchw(), ctx.get_view().shape
    ctx.require_attrs(antialias=0, exclude_outside=0, keep_aspect_ratio_policy="stretch")
    ctx.ignore(1, "extrapolation_value")  # Only tf_crop_and_resize uses these, and it is rejected.
    axes = [normalize_axis(axis, 4) for axis in ctx.get_attr("axes", range(4))]
    size_node, size, scales = None, None, np.ones(4)
    if sizes := ctx.get_constant(3):
        output_shape, origins = np.array(shape), np.zeros(4, int)
        output_shape[axes], origins[axes] = sizes.array, sizes.get_origins()
        scales = output_shape / shape
        size_node, size = _resolve_size(ctx, Constant(output_shape[2:], origins[2:]), scales[2:])
    else:
        scales[axes] = ctx.get_array(2)
    if (scales[:2] != 1).any():
        raise ValueError(f"the scales of the batch and channel axes must be 1, got {scales[:2]}")
    factors = None if size_node is not None or size else scales[2:].tolist()
    inputs = [input_node] if size_node is None else [input_node, size_node]
    attributes = _read_interpolation_mode(ctx, factors)
    return ctx.graph.emit("interpolate", *inputs, **attributes, size=size, scale_factor=factors)


def _resolve_size(
    ctx: OpContext, size: Constant, scales: Array
) -> tuple[int | None, list[int] | None]:
    """Return (node whose size to match, None), (None, fixed size), or (None, None) for `scales`."""
    origins = size.get_origins().tolist()
    node = (origins[0] - 1) // 2  # The inverse of encode_origin.
    if node >= 0 and origins == [encode_origin(node, 0), encode_origin(node, 1)]:
        return node, None
    if (scales % 1 == 0).all() and ctx.is_static_export:
        return None, None
    if not size.is_static:
        raise ValueError("sizes must be static or the size of a feature map, not computed from one")
    return None, size.array.tolist()


def _read_interpolation_mode(ctx: OpContext, factors: list[float] | None) -> Json:
    mode, cubic_coefficient = ctx.get_attr("mode", "nearest"), ctx.get_attr("cubic_coeff_a", -0.75)
    coordinates = ctx.get_attr("coordinate_transformation_mode", "half_pixel")
    rounding = ctx.get_attr("nearest_mode", "round_prefer_floor")
    repeats_pixels = (coordinates, rounding) == ("asymmetric", "floor") or (
        coordinates in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round_prefer")
    )
    if mode == "nearest" and repeats_pixels and factors and set(factors) <= _POWERS_OF_TWO:
        return {"mode": "nearest"}  # Equals torch's nearest mode, which a convolution can fuse.
    return {
        "mode": f"onnx_{mode}",
        "coordinates": coordinates,
        "rounding": rounding,
        "cubic_coefficient": cubic_coefficient,
    }
