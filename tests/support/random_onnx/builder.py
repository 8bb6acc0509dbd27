"""Builds an ONNX graph node by node, and tracks each value's shape at one example size."""

import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT, INT64, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL


class InvalidGraphError(Exception):
    """The random choices do not form a valid graph."""


class Builder:
    def __init__(self, seed, opset, example_shape, declared_shape, attribute_probability):
        self.random, self.opset = random.Random(str(seed)), opset
        self.generator = np.random.default_rng(self.random.getrandbits(32))
        self.example_shape, self.declared_shape = example_shape, declared_shape
        self.attribute_probability = attribute_probability
        self.nodes, self.initializers = [], {}
        self.types = {"input": helper.make_tensor_type_proto(FLOAT, example_shape)}

    def choose(self, *options):
        return self.random.choice(options)

    def sample_bool(self, probability=0.5):
        return self.random.random() < probability

    def sample_ints(self, low, high, count):
        return [self.random.randint(low, high) for _ in range(count)]

    def sample_floats(self, *shape):
        return np.asarray(self.generator.standard_normal(shape), np.float32)

    def sample_axis(self, value):
        rank = len(self.get_shape(value))
        if not rank:
            raise InvalidGraphError
        return self.random.randrange(-rank, rank)

    def sample_attributes(self, op, **choices):
        """Sample attribute values. Omit attributes that the opset lacks, and others at random."""
        schema_attributes = self.get_schema(op).attributes
        return {
            name: self.choose(*options)
            for name, options in choices.items()
            if name in schema_attributes and self.sample_bool(self.attribute_probability)
        }

    def get_schema(self, op):
        if not onnx.defs.has(op, self.opset):
            raise InvalidGraphError
        return onnx.defs.get_schema(op, self.opset)

    def get_shape(self, value):
        return [dim.dim_value for dim in self.types[value].tensor_type.shape.dim]

    def add_constant(self, data):
        """Add an initializer. Python floats become float32, and integers int64."""
        array = np.asarray(data)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        name = f"constant{len(self.initializers)}"
        self.initializers[name] = tensor = numpy_helper.from_array(array, name)
        self.types[name] = helper.make_tensor_type_proto(tensor.data_type, array.shape)
        return name

    def add(self, op, *inputs, output_count=None, shape=None, **attributes):
        """Add a node. An input is a value's name, None, or the data of a constant.

        `shape` gives the output shape where shape inference cannot determine it.
        """
        names = [
            data if isinstance(data, str) else "" if data is None else self.add_constant(data)
            for data in inputs
        ]
        while names and not names[-1]:
            names.pop()
        index = len(self.nodes)
        outputs = [f"value{index}_{position}" for position in range(output_count or 1)]
        node = helper.make_node(op, names, outputs, f"node{index}", **attributes)
        types = {name: self.types[name] for name in names if name}
        constants = {name: self.initializers[name] for name in names if name in self.initializers}
        try:
            self.types |= onnx.shape_inference.infer_node_outputs(
                self.get_schema(op), node, types, constants, [helper.make_opsetid("", self.opset)]
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise InvalidGraphError from error
        if shape is not None:
            element_type = self.types[outputs[0]].tensor_type.elem_type
            self.types[outputs[0]] = helper.make_tensor_type_proto(element_type, shape)
        self.nodes.append(node)
        return outputs if output_count else outputs[0]

    def add_with_list(self, op, value, name, integers, **attributes):
        """Add a node with `integers` as the attribute `name` or, in newer opsets, as input 1."""
        if name not in self.get_schema(op).attributes:
            return self.add(
                op, value, None if integers is None else np.int64(integers), **attributes
            )
        return self.add(op, value, **({name: integers} if integers else {}), **attributes)

    def build_model(self, outputs):
        graph = helper.make_graph(
            self.nodes,
            "graph",
            [helper.make_tensor_value_info("input", FLOAT, self.declared_shape)],
            [helper.make_tensor_value_info(name, FLOAT, None) for name in outputs],
            self.initializers.values(),
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)
