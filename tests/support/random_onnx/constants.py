"""Nodes that read only constants, which the importer evaluates while it loads."""

import numpy as np
from onnx import numpy_helper

from random_onnx.builder import BOOL, FLOAT, INT64
from random_onnx.layers import NODE_BUILDERS, add_pointwise_conv, add_reduction

_UNARY = "Abs Ceil Cos Exp Floor Neg NonZero Relu Round Sigmoid Sign Sin Size"
_BINARY = "Add Sub Mul Div Mod Max Min Equal Greater GreaterOrEqual Less LessOrEqual"


def add_constant_node(builder, op):
    shape = builder.sample_ints(1, 3, 4)
    floats = np.round(4 * builder.sample_floats(*shape)) / 2  # Multiples of 0.5 cause ties.
    data = builder.add_constant(floats)
    axis = builder.sample_axis(data)
    if op in _UNARY.split():
        return builder.add(op, data)
    if op in _BINARY.split():
        dtype = builder.choose(np.float32, np.int64)
        right = builder.generator.choice([-3, -2, 1, 2, 5], shape[builder.choose(0, 2, 4) :])
        attributes = builder.sample_attributes(op, fmod=(0, 1))
        return builder.add(op, dtype(2 * floats), np.asarray(right, dtype), **attributes)
    match op:
        case "And" | "Or" | "Xor":
            return builder.add(op, floats > 0, floats[0, 0] < 1)
        case "Pow":
            base = builder.choose(abs(floats) + 0.5, np.int64(2 * floats))
            return builder.add(op, base, builder.choose(2, 3.0))
        case "Not":
            return builder.add(op, floats > 0)
        case "Where":
            return builder.add(op, floats[0] > 0, data, 0.25)
        case "Cast":
            attributes = builder.sample_attributes(op, saturate=(0, 1), round_mode=("up",))
            return builder.add(op, data, to=builder.choose(INT64, BOOL), **attributes)
        case "CastLike":
            attributes = builder.sample_attributes(op, saturate=(0, 1), round_mode=("up",))
            return builder.add(op, data, builder.choose(1, True, 1.0), **attributes)
        case "Constant":
            forms = {"value": numpy_helper.from_array(floats), "value_float": 1.5, "value_int": 3}
            forms |= {"value_floats": [0.5, 2.0], "value_ints": [4, 5]}
            names = [name for name in forms if name in builder.get_schema(op).attributes]
            constants = [builder.add(op, **{name: forms[name]}) for name in names]
            return add_filters(builder, constants)
        case "ConstantOfShape":
            value = numpy_helper.from_array(builder.choose(np.float32([2.5]), np.int64([3])))
            return builder.add(op, shape, **builder.sample_attributes(op, value=(value,)))
        case "Range":
            limits = builder.choose((0, 5, 2), (4, -3, -3), (0.5, 3.0, 0.75))
            return builder.add(op, *limits, **builder.sample_attributes(op, stash_type=(1,)))
        case "Expand":
            return builder.add(op, floats[:1], [2, 3, 1, 1, 1])
        case "Tile":
            return builder.add(op, data, builder.sample_ints(1, 2, 4))
        case "Trilu":
            diagonal = builder.choose(None, -1, 1)
            return builder.add(op, data, diagonal, **builder.sample_attributes(op, upper=(0, 1)))
        case "Conv":
            attributes = builder.sample_attributes(
                op,
                strides=([1, 1], [2, 1]),
                dilations=([2, 2],),
                group=(1,),
                auto_pad=("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
            )
            if attributes.get("auto_pad", "NOTSET") == "NOTSET":
                attributes |= builder.sample_attributes(op, pads=([0] * 4,))
            else:
                attributes.pop("dilations", None)  # ONNX Runtime rejects the combination
            weight, bias = builder.sample_floats(1, shape[1], 1, 1), builder.choose(None, [0.5])
            return builder.add(op, data, weight, bias, kernel_shape=[1, 1], **attributes)
        case "ReduceMax" | "ReduceMean" | "ReduceMin" | "ReduceProd" | "ReduceSum":
            integers = builder.add_constant(np.int64(floats))
            return add_reduction(builder, op, builder.choose(data, integers))
        case "ArgMax":
            choices = {"axis": (axis,), "keepdims": (0, 1), "select_last_index": (0, 1)}
            return builder.add(op, data, **builder.sample_attributes(op, **choices))
        case "TopK":
            attributes = builder.sample_attributes(op, largest=(0, 1), sorted=(1,)) | {"axis": axis}
            count = builder.sample_ints(1, shape[axis], 1)
            return builder.choose(*builder.add(op, data, count, output_count=2, **attributes))
        case "GatherElements":
            return builder.add(op, data, np.argsort(floats, axis) - shape[axis], axis=axis)
        case "GatherND":
            attributes = builder.sample_attributes(op, batch_dims=(0, 1))
            length = shape[attributes.get("batch_dims", 0)]
            indices = builder.generator.integers(-length, length, (shape[0], 2, 1))
            return builder.add(op, data, indices, **attributes)
        case "ScatterElements" | "ScatterND":
            reductions = ["none", "add", "mul"]
            if builder.opset >= 18:
                reductions += ["max", "min"]
            attributes = builder.sample_attributes(op, reduction=reductions)
            if op == "ScatterND":
                return builder.add(op, data, [[-1]], floats[:1] + 1, **attributes)
            indices = np.argsort(floats, axis)
            return builder.add(op, data, indices, floats + 1, axis=axis, **attributes)
        case "NonMaxSuppression":
            boxes = np.abs(builder.sample_floats(1, 6, 4)) + np.float32([0, 0, 2, 2])
            attributes = builder.sample_attributes(op, center_point_box=(0, 1))
            scores = builder.sample_floats(1, 2, 6)
            return builder.add(op, boxes, scores, [3], [0.3], [-0.4], **attributes)
    return NODE_BUILDERS[op](builder, op, data)


def add_filters(builder, constants):
    """Return a [K, 1, 1, 1] conv weight of all values and all axis lengths of `constants`."""
    shapes = [builder.add("Concat", builder.add("Shape", name), [1], axis=0) for name in constants]
    filters = (
        builder.add("Reshape", builder.add("Cast", name, to=FLOAT), [-1, 1, 1, 1])
        for name in (*constants, *shapes)
    )
    return builder.add("Concat", *filters, axis=0)


def add_foldable_node(builder, op, value):
    """Apply `op` to constants, and expose its output's values and shape as a conv weight."""
    weight = add_filters(builder, [add_constant_node(builder, op)])
    return builder.add("Conv", add_pointwise_conv(builder, value, 1), weight)
