"""Lowers convolution, pooling and padding."""

from collections.abc import Sequence

import numpy as np

from nopad._onnx.loader import normalize_axis
from nopad._onnx.op_context import OpContext, lowers
from nopad._onnx.views import View

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _read_pair(ctx: OpContext, name: str, default: int = 1) -> list[int]:
    if len(pair := ctx.get_attr(name, [default] * 2)) != 2:
        raise ValueError(f"{name} must have a height and a width, got {pair}")
    return list(pair)


def _read_stride_and_dilation(ctx: OpContext) -> dict[str, list[int]]:
    return {"stride": _read_pair(ctx, "strides"), "dilation": _read_pair(ctx, "dilations")}


def _read_padding(ctx: OpContext, *same_modes: str) -> tuple[str, list[int]]:
    """Return (`auto_pad`, `pads`). `same_modes` lists the SAME_* values that are allowed."""
    auto_pad = ctx.get_choice("auto_pad", "NOTSET", "VALID", *same_modes)
    pads = ctx.get_attr("pads", [0] * 4)
    if len(pads) != 4 or min(pads) < 0:
        raise ValueError(f"pads must be 4 non-negative integers, got {pads}")
    if auto_pad != "NOTSET" and any(pads):
        raise ValueError(f"pads must be 0 with auto_pad {auto_pad}, got {pads}")
    return auto_pad, pads


def _lower_padding(ctx: OpContext, input_node: int, kernel: Sequence[int]) -> tuple[int, list[int]]:
    """Return (input node, symmetric padding). Add a pad node if the layer cannot pad by itself."""
    stride, dilation = _read_pair(ctx, "strides"), _read_pair(ctx, "dilations")
    mode, (top, left, bottom, right) = _read_padding(ctx, "SAME_UPPER", "SAME_LOWER")
    is_pool = ctx.node.op != "Conv"
    fill = {"is_lowest": ctx.node.op == "MaxPool"}  # Max pooling pads with the lowest float.
    if mode.startswith("SAME"):
        skips_pixels = any(step > size + 1 for step, size in zip(stride, kernel, strict=True))
        if skips_pixels or (is_pool and dilation != [1, 1]):
            raise ValueError(
                f"runtimes disagree on auto_pad {mode} with kernel_shape {list(kernel)}, "
                f"strides {stride} and dilations {dilation}"
            )
        if stride != [1, 1]:
            if mode == "SAME_LOWER":
                raise ValueError(f"auto_pad {mode} requires strides of 1, got {stride}")
            window = {"kernel_size": kernel, "stride": stride, "dilation": dilation}
            return ctx.graph.add("pad_same", input_node, **fill, **window), [0, 0]
        pad_y, pad_x = (step * (size - 1) for step, size in zip(dilation, kernel, strict=True))
        top, left = ((total + (mode == "SAME_LOWER")) // 2 for total in (pad_y, pad_x))
        bottom, right = pad_y - top, pad_x - left
    exceeds_pool_limit = is_pool and (2 * top > kernel[0] or 2 * left > kernel[1])
    if (top, left) == (bottom, right) and not exceeds_pool_limit:
        return input_node, [top, left]
    return ctx.graph.add("pad", input_node, pad=[left, right, top, bottom], **fill), [0, 0]


@lowers("Conv")
def _lower_conv(ctx: OpContext) -> View:
    view, weight, groups = ctx.get_view(), ctx.get_array(1), ctx.get_attr("group", 1)
    view.check_nchw()
    ctx.require_attrs(kernel_shape=list(weight.shape[2:]))
    is_dense = groups == 1 and weight.shape[1] == len(view.channels)
    if is_dense and ctx.graph.is_channel_permutation(view):  # The weight absorbs the permutation.
        input_node, weight = view.node, weight[:, np.argsort(view.channels)]
    else:
        input_node = ctx.graph.materialize(view)
    input_node, padding = _lower_padding(ctx, input_node, weight.shape[2:])
    inputs = (input_node, ctx.graph.add_weight(weight), ctx.add_weight(2))
    return ctx.graph.emit(
        "conv2d", *inputs, **_read_stride_and_dilation(ctx), padding=padding, groups=groups
    )


@lowers("ConvTranspose")
def _lower_conv_transpose(ctx: OpContext) -> View:
    ctx.require_attrs(kernel_shape=list(ctx.get_array(1).shape[2:]))
    _, pads = _read_padding(ctx)
    if pads[:2] != pads[2:]:
        raise ValueError(f"pads must be symmetric, got {pads}")
    inputs = (ctx.materialize_nchw(), ctx.add_weight(1), ctx.add_weight(2))
    window = _read_stride_and_dilation(ctx)
    window |= {"padding": pads[:2], "output_padding": _read_pair(ctx, "output_padding", 0)}
    return ctx.graph.emit("conv_transpose2d", *inputs, **window, groups=ctx.get_attr("group", 1))


@lowers("MaxPool", "AveragePool")
def _lower_pool(ctx: OpContext) -> View:
    kernel, input_node = _read_pair(ctx, "kernel_shape", 0), ctx.materialize_nchw()
    padded, padding = _lower_padding(ctx, input_node, kernel)
    ctx.ignore("storage_order")  # It affects only MaxPool's Indices output, which is rejected.
    counts_pad, ceil_mode = (bool(ctx.get_attr(key)) for key in ("count_include_pad", "ceil_mode"))
    if padded != input_node and ceil_mode:
        raise ValueError("ceil_mode requires symmetric pads of at most half the kernel")
    window = {"kernel_size": kernel, "stride": _read_pair(ctx, "strides"), "padding": padding}
    dilation = _read_pair(ctx, "dilations")
    if ctx.node.op == "MaxPool":
        return ctx.graph.emit(
            "max_pool2d", padded, **window, dilation=dilation, ceil_mode=ceil_mode
        )
    if padded != input_node and not counts_pad:
        raise ValueError("count_include_pad=0 requires symmetric pads of at most half the kernel")
    if dilation != [1, 1]:
        raise ValueError(f"dilations must be 1, got {dilation}")
    options = {"count_include_pad": counts_pad, "ceil_mode": ceil_mode}
    return ctx.graph.emit("avg_pool2d", padded, **window, **options)


@lowers("Pad")
def _lower_pad(ctx: OpContext) -> View:
    rank = len(ctx.get_view().shape)
    axes = [normalize_axis(axis, rank) for axis in ctx.get_attr("axes", range(rank), input=3)]
    pads = np.zeros((2, rank), int)
    pads[:, axes] = ctx.get_array(1).reshape(2, len(axes))
    mode = _PAD_MODES[ctx.get_choice("mode", *_PAD_MODES)]
    value = float(ctx.get_array(2).item()) if ctx.get_constant(2) else 0.0
    if not pads.any():
        return ctx.get_view()
    node = ctx.materialize_nchw()
    if pads[:, :2].any():
        raise ValueError(f"only the height and the width can be padded, got pads {pads.ravel()}")
    fill = {"is_lowest": True} if value == -np.inf else {"value": value}
    pad = pads.T[[3, 2]].ravel()  # In torch's order: left, right, top, bottom.
    # ONNX Runtime crops first, so cropped pixels are neither reflected nor wrapped.
    if (pad < 0).any():
        node = ctx.graph.add("pad", node, pad=pad.clip(max=0).tolist())
    if (pad > 0).any():
        node = ctx.graph.add("pad", node, pad=pad.clip(min=0).tolist(), mode=mode, **fill)
    return ctx.graph.make_view(node)
