"""For each ONNX operator, a function that applies it to the feature map `value`, at random."""

import math

import numpy as np
import onnx

from random_onnx.builder import FLOAT, InvalidGraphError

NODE_BUILDERS = {}
FLOAT_MAX, INT_MAX = float(np.finfo(np.float32).max), 2**63 - 1


def generates(ops):
    """Return a decorator that registers a generator for the space-separated operators `ops`."""

    def register(generator):
        NODE_BUILDERS.update(dict.fromkeys(ops.split(), generator))
        return generator

    return register


def get_image_shape(builder, value):
    if len(shape := builder.get_shape(value)) != 4:
        raise InvalidGraphError
    return shape


def add_positive_transform(builder, value):
    return builder.add("Add", builder.add("Abs", value), 0.5)


def add_pointwise_conv(builder, value, channel_count):
    in_channels = get_image_shape(builder, value)[1]
    weight = builder.sample_floats(channel_count, in_channels, 1, 1) / in_channels**0.5
    return builder.add("Conv", value, weight)


def add_reshape_like(builder, value, reference):
    shape = builder.get_shape(reference)
    return builder.add("Reshape", value, builder.add("Shape", reference), shape=shape)


@generates("Abs Erf HardSwish Mish Neg Relu Sigmoid Softplus Tanh Identity")
@generates("LeakyRelu Elu Celu Gelu HardSigmoid")
def add_activation(builder, op, value):
    attributes = builder.sample_attributes(
        op, alpha=(0.1, 1 / 6, 1.0, 2.5), beta=(0.5, -0.3), approximate=("none", "tanh")
    )
    result = builder.add(op, value, **attributes)
    return builder.add("Mul", value, result) if builder.sample_bool(0.2) else result


@generates("Log Sqrt Reciprocal")
def add_op_with_positive_input(builder, op, value):
    return builder.add(op, add_positive_transform(builder, value))


@generates("Exp")
def add_exp(builder, op, value):
    return builder.add(op, builder.add("Tanh", value))


@generates("Floor")
def add_floor(builder, op, value):
    """Apply Floor to the graph's input, which has no rounding error that could change the floor."""
    return builder.add(op, "input")


@generates("Clip")
def add_clip(builder, op, value):
    low = builder.choose(None, 0.0, -0.5, 1.0, -FLOAT_MAX, -math.inf, -1e30)
    return builder.add(op, value, low, builder.choose(None, 6.0, 0.3, FLOAT_MAX, math.inf, 1e30))


@generates("Cast")
def add_cast(builder, op, value):
    attributes = builder.sample_attributes(op, saturate=(0, 1), round_mode=("up", "down"))
    cast = builder.add(op, value, to=builder.choose(FLOAT, onnx.TensorProto.DOUBLE), **attributes)
    return builder.add(op, cast, to=FLOAT)


@generates("Dropout")
def add_dropout(builder, op, value):
    inputs = builder.choose((), (0.3,), (0.3, False)) if builder.opset >= 12 else ()
    attributes = builder.sample_attributes(op, ratio=(0.3,), seed=(7,))
    return builder.add(op, value, *inputs, output_count=builder.choose(1, 2), **attributes)[0]


def sample_broadcast_constant(builder, value):
    shape = builder.get_shape(value)
    axis = builder.choose(1, 1, 1, len(shape) - 1, builder.sample_axis(value) % len(shape))
    aligned = [length if index == axis else 1 for index, length in enumerate(shape)]
    return builder.sample_floats(
        *builder.choose((), (1,), aligned, aligned[1:], aligned[axis:], [1, *aligned])
    )


@generates("Add Sub Mul Div Pow Sum Max Min PRelu")
def add_arithmetic(builder, op, value):
    def sample_operand():
        if op == "PRelu" or builder.sample_bool(0.4):
            return builder.add_constant(sample_broadcast_constant(builder, value))
        operand_op = builder.choose(
            "Tanh", "Softmax", "ReduceMean", "ReduceMax", "Transpose", "Gather"
        )
        return NODE_BUILDERS[operand_op](builder, operand_op, value)

    extra_operand_count = builder.choose(0, 1, 1, 2) if op in ("Sum", "Max", "Min") else 1
    operands = [value, *(sample_operand() for _ in range(extra_operand_count))]
    if op != "PRelu":
        builder.random.shuffle(operands)
    if op == "Div":
        operands[1] = add_positive_transform(builder, operands[1])
    if op == "Pow":
        operands = [add_positive_transform(builder, operands[0]), builder.add("Tanh", operands[1])]
    return builder.add(op, *operands)


def sample_sliding_window_attributes(builder, op, kernel):
    attributes = builder.sample_attributes(
        op,
        strides=([1, 1], [2, 2], builder.sample_ints(1, 4, 2)),
        dilations=([1, 1], [1, 1], builder.sample_ints(1, 2, 2)),
        ceil_mode=(0, 1),
        count_include_pad=(0, 1),
        storage_order=(0, 1),
    )
    if builder.sample_bool(0.3):
        modes = ("NOTSET", "VALID", "SAME_UPPER", "SAME_UPPER", "SAME_LOWER")
        return attributes | {"auto_pad": builder.choose(*modes)}
    pads = [builder.random.randrange(size) for size in kernel * 2]
    half_kernel = [size // 2 for size in kernel]
    return attributes | builder.sample_attributes(op, pads=(pads, pads[:2] * 2, half_kernel * 2))


@generates("Conv ConvTranspose")
def add_convolution(builder, op, value):
    channel_count = get_image_shape(builder, value)[1]
    group = builder.choose(
        1, *(count for count in (1, 2, channel_count) if not channel_count % count)
    )
    kernel = builder.choose([1, 1], [2, 2], [3, 3], builder.sample_ints(1, 4, 2))
    channels_per_group = builder.choose(1, 2, 3, 8 if group == 1 else 1)
    attributes = sample_sliding_window_attributes(builder, op, kernel) | builder.sample_attributes(
        op, kernel_shape=(kernel,), group=(group,)
    )
    group = attributes.get("group", 1)
    if op == "Conv":
        weight = builder.sample_floats(group * channels_per_group, channel_count // group, *kernel)
    else:
        weight = builder.sample_floats(channel_count, channels_per_group, *kernel)
        output_padding = [
            builder.random.randrange(step) for step in attributes.get("strides", (1, 1))
        ]
        attributes |= builder.sample_attributes(op, output_padding=(output_padding,))
    bias = builder.choose(None, builder.sample_floats(group * channels_per_group))
    weight /= math.sqrt(channel_count // group * math.prod(kernel))
    result = builder.add(op, value, weight, bias, **attributes)
    if op == "ConvTranspose" and builder.sample_bool(0.25):
        size = builder.get_shape(result)[2:]
        return builder.add(op, value, weight, bias, output_shape=size, **attributes)
    return result


@generates("MaxPool AveragePool")
def add_pool(builder, op, value):
    get_image_shape(builder, value)
    kernel = builder.choose([2, 2], [3, 3], builder.sample_ints(1, 4, 2))
    count = 2 if op == "MaxPool" and builder.sample_bool(0.05) else 1
    attributes = sample_sliding_window_attributes(builder, op, kernel)
    return builder.add(op, value, output_count=count, kernel_shape=kernel, **attributes)[0]


@generates("Pad")
def add_pad(builder, op, value):
    get_image_shape(builder, value)
    modes = ["constant", "reflect", "edge"]
    if builder.opset >= 19:
        modes += ["wrap", "wrap"]
    attributes = builder.sample_attributes(op, mode=modes)
    axes = builder.choose(None, [2, 3], [-1], [3, -2]) if builder.opset >= 18 else None
    pads = np.reshape(builder.sample_ints(builder.choose(0, 0, -1), 3, 8), (2, 4))
    pads[:, :2] *= builder.sample_bool(0.05)
    fill = builder.choose(None, 0.0, 1.5)
    return builder.add(op, value, pads[:, axes or slice(None)].ravel(), fill, axes, **attributes)


@generates("Resize")
def add_resize(builder, op, value):
    shape = get_image_shape(builder, value)
    coordinates = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners") * 4
    attributes = builder.sample_attributes(
        op,
        mode=("nearest", "linear", "linear", "cubic"),
        coordinate_transformation_mode=(*coordinates, "half_pixel_symmetric", "tf_crop_and_resize"),
        nearest_mode=("floor", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        cubic_coeff_a=(-0.75, -0.5),
        extrapolation_value=(2.0,),
        exclude_outside=(0,) * 9 + (1,),
        antialias=(0,) * 9 + (1,),
        keep_aspect_ratio_policy=("stretch",) * 9 + ("not_larger",),
        axes=([0, 1, 2, 3], [2, 3], [-1, -2]),
    )
    axes = attributes.get("axes", [0, 1, 2, 3])
    omitted = np.float32([]) if builder.opset < 13 or builder.sample_bool() else None
    if builder.sample_bool(0.6):
        factors = (0.3, 0.5, 0.7, 1, 1.1, 4 / 3, 1.5, 2, 2, 2.25, 3, 10 / 3, 4)
        scales = np.float32([1, 1, *builder.random.choices(factors, k=2)])
        scales[3] = builder.choose(*scales[2:])
        return builder.add(op, value, omitted, scales[axes], **attributes)
    if builder.sample_bool():
        sizes = np.int64([*shape[:2], *builder.sample_ints(1, 12, 2)])[axes]
        return builder.add(op, value, omitted, omitted, sizes, **attributes)
    chunks = [
        builder.add("Slice", builder.add("Shape", source), [start], [start + 2])
        for source, start in ((value, 0), ("input", 2))
    ]
    sizes = builder.add("Gather", builder.add("Concat", *chunks, axis=0), axes)
    shape[2:] = builder.example_shape[2:]
    return builder.add(op, value, omitted, omitted, sizes, shape=shape, **attributes)


@generates("SpaceToDepth DepthToSpace")
def add_block_shuffle(builder, op, value):
    _, _, height, width = get_image_shape(builder, value)
    block_size = builder.choose(1, 2, 2, 2, 3)
    if op == "DepthToSpace":
        value = add_pointwise_conv(
            builder, value, block_size * block_size * builder.choose(1, 2, 3)
        )
    elif height % block_size or width % block_size:
        raise InvalidGraphError
    attributes = builder.sample_attributes(op, mode=("DCR", "CRD", "CRD"))
    return builder.add(op, value, blocksize=block_size, **attributes)


@generates("BatchNormalization InstanceNormalization")
def add_channel_norm(builder, op, value):
    if len(shape := builder.get_shape(value)) < 3:
        raise InvalidGraphError
    scale, bias, mean, deviation = builder.sample_floats(4, shape[1])
    attributes = builder.sample_attributes(op, epsilon=(0.01, 0.5), momentum=(0.5,))
    if op == "InstanceNormalization":
        return builder.add(op, value, scale, bias, **attributes)
    is_training = builder.sample_bool(0.1)
    attributes |= builder.sample_attributes(op, training_mode=(int(is_training),))
    count = (5 if builder.opset < 14 else 3) if is_training else 1
    variance = deviation**2 + 0.1
    return builder.add(op, value, scale, bias, mean, variance, output_count=count, **attributes)[0]


def add_channels_last(builder, value):
    if len(builder.get_shape(value)) == 4 and builder.sample_bool(0.8):
        return builder.add("Transpose", value, perm=[0, 2, 3, 1])
    return value


@generates("LayerNormalization")
def add_layer_norm(builder, op, value):
    value = add_channels_last(builder, value)
    attributes = builder.sample_attributes(
        op, axis=(-1, builder.sample_axis(value)), epsilon=(0.01, 0.5), stash_type=(1,)
    )
    scale, bias = builder.sample_floats(2, *builder.get_shape(value)[attributes.get("axis", -1) :])
    count = builder.choose(*[1] * 9, 3)
    return builder.add(
        op, value, scale, builder.choose(None, bias), output_count=count, **attributes
    )[0]


@generates("ReduceMean ReduceSum ReduceMax ReduceMin ReduceL2")
def add_reduction(builder, op, value):
    single_axes = [[builder.sample_axis(value)] for _ in range(3)]
    axes = builder.choose(*single_axes, [1], [2, 3], [-1, -2], [1, 2, 3], None, [])
    attributes = builder.sample_attributes(op, keepdims=(0, 1, 1), noop_with_empty_axes=(0, 1))
    return builder.add_with_list(op, value, "axes", axes, **attributes)


@generates("GlobalAveragePool GlobalMaxPool")
def add_global_pool(builder, op, value):
    if len(builder.get_shape(value)) < 3:
        raise InvalidGraphError
    return builder.add(op, value)


@generates("Softmax")
def add_softmax(builder, op, value):
    return builder.add(
        op, value, **builder.sample_attributes(op, axis=(1, builder.sample_axis(value)))
    )


@generates("MatMul")
def add_matrix_product(builder, op, value):
    value = add_channels_last(builder, value)
    length = math.prod(builder.get_shape(value)[-1:])
    return builder.add(op, value, builder.sample_floats(length, builder.choose(1, 2, 5)))


@generates("Gemm")
def add_gemm(builder, op, value):
    matrix = builder.add("Flatten", add_global_pool(builder, "GlobalMaxPool", value))
    attributes = builder.sample_attributes(
        op, alpha=(0.5,), beta=(2.0, 0.0), transA=(0, 0, 0, 1), transB=(0, 1)
    )
    weight = builder.sample_floats(builder.get_shape(matrix)[1 - attributes.get("transA", 0)], 3)
    bias = builder.choose(None, *(builder.sample_floats(*shape) for shape in ([], [3], [1, 3])))
    return builder.add(
        op, matrix, weight.T if attributes.get("transB") else weight, bias, **attributes
    )


@generates("attention")
def add_attention(builder, _, value):
    heads, head_dim = builder.sample_ints(1, 3, 2)
    features = [add_pointwise_conv(builder, value, heads * head_dim) for _ in range(3)]
    # Queries, keys and values have shape [batch, heads, head_dim, tokens].
    queries, keys, values = (
        builder.add("Reshape", name, [0, heads, head_dim, -1]) for name in features
    )

    def transpose(matrix):
        return builder.add("Transpose", matrix, perm=[0, 1, 3, 2])

    scores = builder.add("MatMul", transpose(queries), keys)
    if builder.sample_bool():
        scores = builder.add(builder.choose("Mul", "Div"), scores, builder.choose(0.7, [1.5]))
    weights = builder.add("Softmax", scores, axis=builder.choose(-1, 3, 2))
    if builder.sample_bool():
        result = builder.add("MatMul", values, builder.choose(weights, *[transpose(weights)] * 2))
    else:
        result = transpose(builder.add("MatMul", weights, transpose(values)))
    return add_reshape_like(builder, result, features[0])


@generates("Transpose")
def add_transpose(builder, op, value):
    rank = len(builder.get_shape(value))
    order = builder.random.sample(range(rank), rank)
    return builder.add(op, value, **({"perm": order} if rank and builder.sample_bool(0.9) else {}))


@generates("Reshape")
def add_reshape(builder, op, value):
    shape = builder.get_shape(value)
    length = builder.choose(1, 2, 3)
    targets = ([0, 0, -1], [0, -1], [0, length, -1], [-1], [0, -1, length], [0, 0, -1, 1])
    target = builder.choose(*targets, builder.random.sample(shape, len(shape)))
    attributes = builder.sample_attributes(op, allowzero=(0, int(0 not in target)))
    return builder.add(op, value, np.int64(target), **attributes)


@generates("Shape")
def add_grouped_layer(builder, op, value):
    """Add a channel shuffle or a group norm, between reshapes that are computed from the shape."""
    groups, channels_per_group = builder.sample_ints(1, 3, 2)
    features = add_pointwise_conv(builder, value, groups * channels_per_group)
    batch_size, _, *spatial_size = builder.get_shape(features)
    if builder.opset >= 15:
        size = builder.add(op, features, start=builder.choose(2, -2), end=builder.choose(4, 9))
    else:
        size = builder.add("Gather", builder.add(op, features), [2, 3])
    target = builder.add("Concat", [0, groups, channels_per_group], size, axis=0)
    grouped = builder.add(
        "Reshape", features, target, shape=[batch_size, groups, channels_per_group, *spatial_size]
    )
    if builder.sample_bool():
        result = builder.add("Transpose", grouped, perm=[0, 2, 1, 3, 4])
    else:
        inner_op = builder.choose("InstanceNormalization", "Softmax")
        result = NODE_BUILDERS[inner_op](builder, inner_op, grouped)
    return add_reshape_like(builder, result, features)


@generates("Flatten")
def add_flatten(builder, op, value):
    return builder.add(
        op, value, **builder.sample_attributes(op, axis=(builder.sample_axis(value),))
    )


@generates("Unsqueeze Squeeze")
def add_unit_axes(builder, op, value):
    rank = len(builder.get_shape(value)) + (count := builder.choose(1, 2))
    axes = [axis - builder.choose(0, rank) for axis in builder.random.sample(range(rank), count)]
    value = builder.add_with_list("Unsqueeze", value, "axes", axes)
    if op == "Unsqueeze":
        return value
    return builder.add_with_list(op, value, "axes", builder.choose(axes, axes[:1], None, []))


def sample_channel_axis(builder, value):
    """Return an axis, usually axis 1, and its length."""
    shape, axis = builder.get_shape(value), builder.sample_axis(value)
    axis = 1 if len(shape) > 1 and builder.sample_bool(0.75) else axis
    return axis, shape[axis]


@generates("Gather")
def add_gather(builder, op, value):
    axis, length = sample_channel_axis(builder, value)
    indices = builder.generator.integers(-length, length, builder.choose((), 1, 3, length, (2, 2)))
    return builder.add(op, value, indices, **({"axis": axis} if axis else {}))


@generates("Split")
def add_split(builder, op, value):
    axis, length = sample_channel_axis(builder, value)
    count = builder.random.randint(1, min(length, 3))
    boundaries = sorted(builder.random.sample(range(1, length), count - 1))
    lengths = builder.choose(None, np.diff([0, *boundaries, length]).tolist())
    attributes = {"num_outputs": count} if lengths is None and builder.opset >= 18 else {}
    chunks = builder.add_with_list(
        op, value, "split", lengths, output_count=count, axis=axis, **attributes
    )
    return builder.choose(*chunks)


@generates("Slice")
def add_slice(builder, op, value):
    if builder.sample_bool(0.3):
        return builder.add(op, value, builder.sample_ints(0, 1, 2), [INT_MAX] * 2, [2, 3], [2, 2])
    axis, length = sample_channel_axis(builder, value)
    step = builder.choose(1, 1, 2, -1, -2)
    start = builder.random.randint(-length - 1, length)
    end = builder.choose(
        INT_MAX, step // abs(step) * INT_MAX, builder.random.randint(-length, length)
    )
    return builder.add(op, value, [start], [end], [axis], None if step == 1 else [step])


@generates("Concat")
def add_concat(builder, op, value):
    if builder.sample_bool(0.2):
        channel_count = get_image_shape(builder, value)[1]
        levels = (value, add_pointwise_conv(builder, "input", channel_count))
        return builder.add(
            op, *(builder.add("Reshape", features, [0, 0, -1]) for features in levels), axis=2
        )
    others = builder.random.choices(("Tanh", "Gather", "Identity"), k=builder.choose(0, 1, 1, 2))
    chunks = [NODE_BUILDERS[other](builder, other, value) for other in others]
    return builder.add(op, *chunks, value, axis=sample_channel_axis(builder, value)[0])


@generates("residual")
def add_residual_block(builder, _, value):
    """Add a pattern that nopad fuses: parallel convolutions, a norm, a sum and an activation."""
    count = builder.choose(2, 8)
    features = add_pointwise_conv(builder, value, count)
    conv3x3 = builder.add(
        "Conv", features, builder.sample_floats(count, count, 3, 3) / count, pads=[1] * 4
    )
    for op in builder.random.sample(
        ("BatchNormalization", "Relu", "Sigmoid"), builder.choose(0, 1)
    ):
        conv3x3 = NODE_BUILDERS[op](builder, op, conv3x3)
    branch = builder.choose(features, add_pointwise_conv(builder, features, count))
    return builder.add("Relu", builder.add("Add", *builder.random.sample((conv3x3, branch), 2)))
