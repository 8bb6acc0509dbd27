"""Edge cases of ONNX operators, and errors for attributes or inputs that are not supported."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx.helper import make_node

import nopad
from nopad._onnx import constants, op_context
from onnx_models import save_model

pytestmark = pytest.mark.cpu_only

FLOAT_MAX = np.finfo(np.float32).max


def assert_matches_onnx_runtime(path, *shapes, input_scale=1.0):
    images = [input_scale * torch.randn(shape) for shape in shapes]
    session = onnxruntime.InferenceSession(path)
    for image, (actual,) in zip(images, nopad.Network(path)(images), strict=True):
        (expected,) = session.run(None, {"x": image[None].numpy()})
        torch.testing.assert_close(actual, torch.from_numpy(expected))


@pytest.mark.parametrize("op", ["ReduceMean", "ReduceMax", "ReduceSum", "ReduceL2"])
@pytest.mark.parametrize(("axis", "channel_count"), [(0, 3), (1, 1)])
def test_reduction_over_unit_axis_matches_onnx_runtime(op, axis, channel_count, tmp_path):
    nodes = [make_node(op, ["x", "axes"], ["y"])]
    path = save_model(tmp_path, nodes, {"axes": [axis]}, ("n", channel_count, "h", "w"))
    assert_matches_onnx_runtime(path, (channel_count, 5, 7))


@pytest.mark.parametrize("scale", [0.3, 0.7, 1.1, 2.25, 3])
@pytest.mark.parametrize(
    ("mode", "coordinate_mode", "nearest_mode"),
    [
        ("nearest", "asymmetric", "floor"),
        ("nearest", "half_pixel", "round_prefer_ceil"),
        ("linear", "half_pixel", "floor"),
        ("linear", "pytorch_half_pixel", "floor"),
        ("cubic", "half_pixel", "floor"),
    ],
)
def test_resize_with_fractional_scale_matches_onnx_runtime(
    scale, mode, coordinate_mode, nearest_mode, tmp_path
):
    attributes = {"coordinate_transformation_mode": coordinate_mode, "nearest_mode": nearest_mode}
    nodes = [make_node("Resize", ["x", "", "scales"], ["y"], mode=mode, **attributes)]
    path = save_model(tmp_path, nodes, {"scales": np.float32([1, 1, scale, scale])})
    assert_matches_onnx_runtime(path, (1, 10, 20), (1, 9, 40), (1, 4, 5))


@pytest.mark.parametrize("limits", [(-1, FLOAT_MAX), (-FLOAT_MAX, 1), (-1e30, 1e25)])
def test_clip_with_extreme_limits_matches_onnx_runtime(limits, tmp_path):
    nodes = [make_node("Clip", ["x", "min", "max"], ["y"])]
    path = save_model(tmp_path, nodes, dict(zip(("min", "max"), np.float32(limits), strict=True)))
    assert_matches_onnx_runtime(path, (1, 6, 6), input_scale=1e30)


def test_clip_with_large_max_is_not_fused_to_relu(tmp_path):
    nodes = [make_node("Clip", ["x", "min", "max"], ["y"])]
    path = save_model(tmp_path, nodes, {"min": np.float32(0), "max": np.float32(1e12)})
    assert_matches_onnx_runtime(path, (1, 6, 6), input_scale=1e13)


def test_pad_larger_than_image_wraps_or_raises(tmp_path):
    def save_pad_model(mode):
        nodes = [make_node("Pad", ["x", "pads"], ["y"], "margin", mode=mode)]
        return save_model(tmp_path, nodes, {"pads": [0, 0, 5, 1, 0, 0, 0, 7]})

    images = [torch.rand(1, 9, 8), torch.rand(1, 2, 3)]
    for image, (actual,) in zip(images, nopad.Network(save_pad_model("wrap"))(images), strict=True):
        assert np.array_equal(actual[0], np.pad(image, [(0, 0), (5, 0), (1, 7)], "wrap"))
    with pytest.raises(ValueError, match=r"margin \(pad\): .* too small for reflect padding of 5"):
        nopad.Network(save_pad_model("reflect"), threads=1)(images)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_space_to_depth_mode_matches_onnx_runtime(mode, tmp_path):
    nodes = [make_node("SpaceToDepth", ["x"], ["y"], blocksize=2, mode=mode)]
    assert_matches_onnx_runtime(
        save_model(tmp_path, nodes, {}, (1, 3, "h", "w"), opset=28), (3, 4, 6)
    )


@pytest.mark.parametrize("strides", [[32, 32], [1, 32]])
def test_network_rejects_dynamic_dimension_collapsed_to_one_pixel(strides, tmp_path):
    pool_attributes = {"kernel_shape": [1, 1], "strides": strides}
    nodes = [
        make_node("MaxPool", ["x"], ["coarse"], **pool_attributes),
        make_node("MaxPool", ["coarse"], ["y"], "second", **pool_attributes),
    ]
    with pytest.raises(ValueError, match=r"'second' \(MaxPool\): .* to one pixel"):
        nopad.Network(save_model(tmp_path, nodes))


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        (make_node("Softmax", ["data"], ["folded"]), 11),
        (make_node("Unsqueeze", ["data"], ["folded"], axes=[2, 1]), 11),
        (make_node("Squeeze", ["data", "empty"], ["folded"]), 13),
        (make_node("Slice", ["data", "start", "start", "neg1", "neg1"], ["folded"]), 13),
    ],
    ids=["Softmax", "Unsqueeze", "Squeeze", "Slice"],
)
def test_constant_folding_matches_onnx_runtime_where_onnx_evaluator_differs(node, opset, tmp_path):
    nodes = [
        node,
        make_node("Shape", ["folded"], ["shape"]),
        make_node("Cast", ["shape"], ["lengths"], to=onnx.TensorProto.FLOAT),
        make_node("Reshape", ["lengths", "filters"], ["first"]),
        make_node("Reshape", ["folded", "filters"], ["second"]),
        make_node("Concat", ["first", "second"], ["weight"], axis=0),
        make_node("Conv", ["x", "weight"], ["y"]),
    ]
    initializers = {
        "data": torch.randn(1, 3, 2),
        "empty": np.int64([]),
        "start": [-9],
        "neg1": [-1],
    }
    path = save_model(tmp_path, nodes, initializers | {"filters": [-1, 1, 1, 1]}, opset=opset)
    assert_matches_onnx_runtime(path, (1, 2, 2))


@pytest.mark.parametrize("auto_pad", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
def test_constant_folding_accepts_conv_with_auto_pad(auto_pad, tmp_path):
    """torch's dynamo exporter writes auto_pad on every Conv, also in the decoding of a YOLO."""
    nodes = [
        make_node("Conv", ["data", "bins"], ["weight"], auto_pad=auto_pad, strides=[1, 1]),
        make_node("Conv", ["x", "weight"], ["y"]),
    ]
    initializers = {"data": torch.randn(2, 4, 2, 3), "bins": torch.randn(1, 4, 1, 1)}
    assert_matches_onnx_runtime(save_model(tmp_path, nodes, initializers), (1, 4, 5))


def test_network_rejects_outer_product_of_pixels(tmp_path):
    nodes = [
        make_node("Reshape", ["x", "shape"], ["column"]),
        make_node("Transpose", ["column"], ["row"]),
        make_node("Sub", ["column", "row"], ["differences"], "outer"),
        make_node("ReduceMax", ["differences", "axes"], ["y"]),
    ]
    path = save_model(tmp_path, nodes, {"shape": [-1, 1], "axes": [0, 1]})
    with pytest.raises(ValueError, match=r"'outer' \(Sub\)"):
        nopad.Network(path)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (
            make_node("BatchNormalization", ["x", *["ones"] * 4], ["y", "a", "b", "c", "d"]),
            r"\(BatchNormalization\): output 1 \('a'\)",
        ),
        (
            make_node("MaxPool", ["x"], ["y", "indices"], kernel_shape=[2, 2]),
            r"\(MaxPool\): output 1 \('indices'\)",
        ),
        (
            make_node("MaxPool", ["x"], ["y"], kernel_shape=[2, 2], auto_pad="VALID", pads=[1] * 4),
            r"\(MaxPool\): .*pads",
        ),
        (make_node("Conv", ["x", "weight"], ["y"], kernel_shape=[3, 3]), "kernel_shape"),
        (make_node("DepthToSpace", ["x"], ["y"], blocksize=1, mode="RCD"), "mode"),
        (make_node("Relu", ["x"], ["y"], __hint=1), r"\(Relu\): attribute '__hint'"),
        (make_node("Resize", ["x", "", "scales", "sizes"], ["y"]), r"input 2 \('scales'\)"),
    ],
)
def test_network_rejects_unsupported_attribute_input_or_output(node, message, tmp_path):
    initializers = {"ones": np.float32([1]), "weight": np.ones((1, 1, 1, 1), np.float32)}
    initializers |= {"scales": np.float32([1, 1, 2, 2]), "sizes": [1, 1, 5, 5]}
    with pytest.raises(ValueError, match=message):
        nopad.Network(save_model(tmp_path, [node], initializers, opset=13))


def test_attribute_or_input_that_lowering_ignores_is_rejected(tmp_path, monkeypatch):
    """The patched lowerings simulate operators that gain an attribute or an input."""
    monkeypatch.setitem(op_context.LOWERINGS, "LeakyRelu", op_context.LOWERINGS["Identity"])
    monkeypatch.setitem(op_context.LOWERINGS, "PRelu", op_context.LOWERINGS["Identity"])
    slope = {"slope": np.float32([[2]])}
    with pytest.raises(ValueError, match=r"'#0' \(LeakyRelu\): attribute 'alpha'"):
        nopad.Network(save_model(tmp_path, [make_node("LeakyRelu", ["x"], ["y"], alpha=0.5)]))
    with pytest.raises(ValueError, match=r"\(PRelu\): input 1 \('slope'\)"):
        nopad.Network(save_model(tmp_path, [make_node("PRelu", ["x", "slope"], ["y"])], slope))
    monkeypatch.setitem(constants.FOLDABLE_OPS, "Trilu", ())
    nodes = [
        make_node("Trilu", ["slope"], ["triangle"], upper=0),
        make_node("Mul", ["x", "triangle"], ["y"]),
    ]
    with pytest.raises(ValueError, match=r"\(Trilu\): attribute 'upper'"):
        nopad.Network(save_model(tmp_path, nodes, slope))


def test_dropout_mask_may_be_declared_but_not_read(tmp_path):
    dropout = make_node("Dropout", ["x"], ["y", "mask"], "drop")
    assert_matches_onnx_runtime(save_model(tmp_path, [dropout]), (1, 2, 3))
    dropout.output[0] = "unused"
    path = save_model(
        tmp_path, [dropout, make_node("Cast", ["mask"], ["y"], to=onnx.TensorProto.FLOAT)]
    )
    with pytest.raises(ValueError, match=r"'mask' of node 'drop' \(Dropout\)"):
        nopad.Network(path)


def test_network_rejects_untested_opset(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 99)
    with pytest.raises(ValueError, match=r"opset 29: .* from 11 to 28"):
        nopad.Network(save_model(tmp_path, [make_node("Relu", ["x"], ["y"])], opset=29))


@pytest.mark.parametrize(
    ("kernel_size", "options"),
    [
        (5, {}),
        (3, {"stride": 2, "padding": 1, "output_padding": 1}),
        (4, {"stride": 3, "padding": 2, "dilation": 2, "groups": 2}),
    ],
)
def test_conv_transpose_is_bitwise_invariant_to_batch_and_thread_count(
    kernel_size, options, tmp_path
):
    weight = torch.randn(64, 64, kernel_size, kernel_size) / 64
    bias = torch.randn(64 * options.get("groups", 1))
    attributes = {
        "strides": [options.get("stride", 1)] * 2,
        "pads": [options.get("padding", 0)] * 4,
        "dilations": [options.get("dilation", 1)] * 2,
        "output_padding": [options.get("output_padding", 0)] * 2,
        "group": options.get("groups", 1),
    }
    nodes = [make_node("ConvTranspose", ["x", "weight", "bias"], ["y"], **attributes)]
    path = save_model(tmp_path, nodes, {"weight": weight, "bias": bias}, (1, 64, "h", "w"))
    images = [torch.randn(64, *size) for size in ((20, 30), (7, 9), (5, 5), (1, 3))]
    results = nopad.Network(path, threads=1)(images)
    expected = [[F.conv_transpose2d(image[None], weight, bias, **options)] for image in images]
    torch.testing.assert_close(results, expected)
    for thread_count in (2, 3):
        network = nopad.Network(path, threads=thread_count)
        torch.testing.assert_close([network([x])[0] for x in images], results, rtol=0, atol=0)
