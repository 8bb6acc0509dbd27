"""Checks every operator's schema, dispatch keys, meta kernel and support for torch.compile."""

import pytest
import torch

from nopad import BoxBatch, ImageBatch, ops
from roi_inputs import make_random_batch, make_random_boxes

FLAT_SIZES = [5, 6, 3, 4]  # The height and width of two images.
PIXEL_COUNT = 5 * 6 + 3 * 4
# The `tiling` of the halo tile operators: (size, stride, dilation, padding) per axis, the tile
# count, and each image's tile rows and columns.
HALO_TILING = [*[4, 2, 1, 1] * 2, 16, 3, 3, 2, 2]


def make_sample_arguments(device, dense):
    """Map each operator to arguments in schema order. `dense` selects NCHW input for ROI ops."""

    def randn(*shape, grad=True):
        return torch.randn(*shape).to(device).requires_grad_(grad)

    boxes, offsets = make_random_boxes(3, 5, 6).to(device), [0, 1, 3]
    features = randn(2, 8, 5, 6) if dense else randn(PIXEL_COUNT, 8)
    roi_arguments = ([2, 5, 6] if dense else FLAT_SIZES, dense, boxes, offsets, [2, 2])
    quantized = (features.detach() * 20).to(torch.int8)
    multi_scale_arguments = (
        roi_arguments[0] * 2,
        *roi_arguments[1:],
        [1.0, 0.5],
        2,
        False,
        32.0,
        4,
    )
    scores = randn(3, grad=False)
    window = ([2, 2], [1, 1], [1, 1])  # stride, padding, dilation

    def make_attention_arguments(grad):
        qkv = (randn(count, 8, grad=grad) for count in (4, 6, 6))
        return (*qkv, [0, 2, 4], [0, 3, 6], 2, 0.5, randn(1, 2, 2, 3, grad=grad), [0, 0])

    def make_deformable_arguments(grad):
        locations = torch.rand(3, 2, 3, 2).to(device).requires_grad_(grad)
        return (
            randn(PIXEL_COUNT, 8, grad=grad),
            locations,
            randn(3, 2, 3, grad=grad),
            FLAT_SIZES,
            offsets,
            [3],
        )

    return {
        "attention": (*make_attention_arguments(True), 0.0),
        "blocked_attention": make_attention_arguments(True),
        "blocked_attention_backward": (
            *(randn(4, *shape, grad=False) for shape in ([8], [8], [2, 2])),
            True,
            *make_attention_arguments(False),
        ),
        "deformable_attention": make_deformable_arguments(True),
        "deformable_attention_backward": (
            randn(3, 8, grad=False),
            *make_deformable_arguments(False),
        ),
        "roi_align": ([features, randn(*features.shape)], *multi_scale_arguments),
        "roi_align_backward": (randn(3, 8, 2, 2), *multi_scale_arguments),
        "quantized_roi_align": (quantized, *roi_arguments, 1.0, 2, False, 0.1, 3),
        "ps_roi_align": (features, *roi_arguments, 1.0, 2),
        "ps_roi_align_backward": (randn(3, 2, 2, 2), *roi_arguments, 1.0, 2),
        "roi_pool": (features, *roi_arguments, 1.0),
        "roi_pool_backward": (
            randn(3, 8, 2, 2, grad=False),
            features.detach(),
            *roi_arguments,
            1.0,
        ),
        "ps_roi_pool": (features, *roi_arguments, 1.0),
        "ps_roi_pool_backward": (randn(3, 2, 2, 2), *roi_arguments, 1.0),
        "nms": (boxes, scores, offsets, 0.1, scores.long(), scores > -1, 1),
        "scale_segments": (randn(3, 8), randn(2, 8), offsets, False),
        "transpose_matrices": (randn(2, 3, 5),),
        "transpose_matrices_backward": (randn(2, 3, 5),),
        "segment_topk": (scores, offsets, 1),
        "grid_anchors": (boxes, [2, 3, 4, 4, 1, 2]),
        "decode_boxes": (randn(3, 8, grad=False), boxes, offsets, FLAT_SIZES, [1.0] * 4, 4.0),
        "match_boxes": (boxes, offsets, boxes[:2], [0, 1, 2], 0.3, 0.7, True),
        "match_anchor_centers": (boxes, offsets, boxes[:2], [0, 1, 2], 1.5),
        "crop_masks": (
            [features.new_ones(1, 4, 5).bool()] * 2,
            FLAT_SIZES,
            boxes,
            offsets,
            scores.long(),
            3,
        ),
        "paste_masks": (randn(3, 1, 4, 4, grad=False), boxes, offsets, FLAT_SIZES),
        "decode_keypoints": (randn(3, 2, 4, 4, grad=False), boxes),
        "resize_normalize": (
            [randn(1, 2, 5, grad=False), randn(1, 3, 3, grad=False)],
            [0, 1],
            [3] * 4,
            [4] * 4,
            [0.5],
            [2.0],
            torch.float32,
        ),
        "conv2d": (randn(PIXEL_COUNT, 2), FLAT_SIZES, randn(3, 2, 3, 3), randn(3), *window, 1),
        "packed_conv2d": (
            randn(PIXEL_COUNT, 2),
            FLAT_SIZES,
            randn(3, 2, 3, 3),
            randn(3),
            *window,
            1,
            randn(5, 3),
            [2, 2, 1, 1],
            True,
        ),
        "packed_conv2d_backward": (
            randn(PIXEL_COUNT, 3, grad=False),
            randn(PIXEL_COUNT, 2, grad=False),
            FLAT_SIZES,
            randn(3, 2, 3, 3, grad=False),
            *window[1:],
            [1, 1],
            1,
            True,
        ),
        "segment_sums": (randn(PIXEL_COUNT, 2), [0, 30, PIXEL_COUNT], torch.float32),
        "segment_sums_backward": (
            randn(2, 3, grad=False).double().requires_grad_(),
            [0, 30, PIXEL_COUNT],
            torch.float32,
        ),
        "normalize": (
            randn(PIXEL_COUNT, 4),
            [0, 30, PIXEL_COUNT],
            2,
            randn(4),
            randn(4),
            1e-5,
            None,
        ),
        "normalize_backward": (
            randn(PIXEL_COUNT, 4, grad=False),
            randn(PIXEL_COUNT, 4, grad=False),
            [0, 30, PIXEL_COUNT],
            randn(2, 2, 2, grad=False).double().abs(),
            False,
            randn(4, grad=False),
            1e-5,
        ),
        "max_pool2d": (randn(PIXEL_COUNT, 2), FLAT_SIZES, [3, 3], *window, False),
        "avg_pool2d": (randn(PIXEL_COUNT, 2), FLAT_SIZES, [3, 3], *window[:2], False, True, None),
        "resize": (randn(PIXEL_COUNT, 2), FLAT_SIZES, [4, 9, 2, 2], "bilinear", False),
        "gather_halo_tiles": (randn(PIXEL_COUNT, 2), FLAT_SIZES, HALO_TILING, 0.5),
        "scatter_halo_tiles": (
            randn(16 * 16, 2),
            FLAT_SIZES,
            HALO_TILING,
            randn(2),
            randn(5, 2),
            [2, 2, 1, 1],
            1,
            False,
        ),
        "scatter_halo_tiles_into": (
            randn(PIXEL_COUNT, 2, grad=False),
            randn(16 * 16, 2, grad=False),
            *(FLAT_SIZES, HALO_TILING, None, randn(5, 2, grad=False), [2, 2, 1, 1], 4, True),
        ),
        "resample": (randn(PIXEL_COUNT, 2), FLAT_SIZES, [4, 9, 2, 2], 2, [0.0] * 16),
        "resample_backward": (randn(40, 2), FLAT_SIZES, [4, 9, 2, 2], 2, [0.0] * 16),
        "decode_yolo_head": (
            *([randn(PIXEL_COUNT, width, grad=False)] for width in (8, 3)),
            [],
            [randn(PIXEL_COUNT, 1, grad=False)],
            *(FLAT_SIZES, [8.0], [0.0, 0.0], 0, 0.5, True),
        ),
        "assign_targets": (
            boxes[:1].repeat(PIXEL_COUNT, 1),
            randn(PIXEL_COUNT, 3, grad=False),
            None,
            *(FLAT_SIZES, [8.0], 1, boxes, scores.long(), offsets, 2, False),
        ),
        "rotated_fast_nms": (
            randn(3, 5, grad=False).abs(),
            scores.long(),
            scores > -1,
            offsets,
            0.1,
        ),
        "prototype_masks": (
            *(
                randn(PIXEL_COUNT, 2, grad=False),
                FLAT_SIZES,
                randn(3, 2, grad=False),
                boxes,
                boxes,
                offsets,
            ),
            *([1.0, 1.0, 1.0, 0.0, 0.0] * 2, FLAT_SIZES, 0),
        ),
        "upload_integers": (scores, offsets),
        "upsample_add": (randn(PIXEL_COUNT, 2), FLAT_SIZES, randn(13, 2), [3, 3, 2, 2]),
    }


OPERATOR_NAMES = list(make_sample_arguments("cpu", False))


def test_every_operator_has_sample_arguments():
    names = torch._C._dispatch_get_all_op_names()
    names = {name.removeprefix("nopad::") for name in names if name.startswith("nopad::")}
    # The executor's operator has only CUDA kernels, and is never traced.
    assert names == {*OPERATOR_NAMES, "sliding_window_into"}


@pytest.mark.parametrize(
    ("name", "dense"),
    [(name, False) for name in OPERATOR_NAMES]
    + [(name, True) for name in OPERATOR_NAMES if "roi" in name],
)
def test_operator_passes_opcheck(device, name, dense):
    operator = getattr(torch.ops.nopad, name).default
    if name.startswith(("packed_", "blocked_")):  # These operators have only CPU kernels.
        device = "cpu"

    results = torch.library.opcheck(operator, make_sample_arguments(device, dense)[name])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", OPERATOR_NAMES)
@pytest.mark.parametrize("key", ["CPU", "CUDA", "Meta", "Autograd", "AutocastCPU", "AutocastCUDA"])
def test_operator_has_kernel_for_dispatch_key(name, key):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    # Composite operators are built from other operators, and need no kernel for each key.
    assert has_kernel(f"nopad::{name}", key) or has_kernel(
        f"nopad::{name}", "CompositeImplicitAutograd"
    )


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_non_composite_operator_is_tagged_cudagraph_unsafe(name):
    operator = getattr(torch.ops.nopad, name).default
    is_composite = operator.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CompositeImplicitAutograd
    )
    assert is_composite or torch.Tag.cudagraph_unsafe in operator.tags


def apply_all_roi_operators(input, boxes):
    outputs = (
        ops.roi_align(input, boxes, 2, 0.5, aligned=True),
        ops.multi_scale_roi_align([input, input], boxes, 2, [1.0, 0.5], canonical_scale=32),
        ops.roi_pool(input, boxes, 2),
        ops.ps_roi_align(input, boxes, 2),
        ops.ps_roi_pool(input, boxes, 2),
    )
    return torch.cat(outputs, dim=1).sin()


@pytest.mark.parametrize(
    "input_format", ["ragged", "dense with box list", "dense with [K, 5] boxes"]
)
def test_roi_operators_compile_without_graph_breaks(device, input_format):
    torch.compiler.reset()
    # Inductor is slow on the CPU, so only the most important input format uses it.
    backend = "inductor" if input_format == "ragged" else "aot_eager"
    compiled = torch.compile(apply_all_roi_operators, fullgraph=True, backend=backend)
    for height, count in ((6, 2), (9, 5)):
        boxes = [make_random_boxes(n, height, 7).to(device) for n in (count, 3)]
        if input_format == "ragged":
            input, boxes = (
                make_random_batch([(height, 7), (4, 5)], 8, device),
                BoxBatch.from_list(boxes),
            )
        else:
            input = torch.randn(2, 8, height, 7).to(device)
        if input_format == "dense with [K, 5] boxes":
            boxes = torch.cat([boxes[0].new_ones(count, 1), boxes[0]], dim=1)
        leaf = (input.values if isinstance(input, ImageBatch) else input).requires_grad_()
        outputs = [function(input, boxes) for function in (compiled, apply_all_roi_operators)]
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaf) for y in outputs))
