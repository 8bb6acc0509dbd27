"""A graph pass that moves the weights of an imported YOLO model into trainable modules."""

import json
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from nopad._graph import Graph, Json, Node, find_ancestors

# The state_dict prefix of the convolutions in each section of the network.
_SECTION_PREFIXES = {
    "stem": "backbone.stem",
    "stages": "backbone.stages",
    "neck": "neck",
    "predictors": "predictors",
}
_MAX_STEM_STRIDE = 4


class ConvWeights(nn.Module):
    """The tensors of a convolution, whose effective weight is `weight * gain`.

    An ONNX export has its batch norms folded in, so its filters' L2 norms differ by up to 1000x,
    too much for one learning rate. The constant `gain` is each filter's norm, so `weight`'s is ~1.
    """

    gain: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, gain: Tensor | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.clone())
        self.bias = None if bias is None else nn.Parameter(bias.clone())
        self.register_buffer("gain", None if gain is None else gain.clone())


@dataclass
class TrainableNetwork:
    layers: dict[str, list[ConvWeights]]  # The keys are those of `_SECTION_PREFIXES`.
    graph: Graph = field(default_factory=Graph)  # Its weight keys are the model's state_dict keys.
    constants: list[Tensor] = field(default_factory=list)  # The weights of all other operators.
    class_layers: list[ConvWeights] = field(default_factory=list)  # These output class logits.

    @property
    def graph_json(self) -> str:
        return json.dumps(self.graph.to_json())

    @property
    def output_names(self) -> list[str]:
        return [name for name, _ in self.graph.outputs]

    def add_weights(self, layer: ConvWeights, section: str, module: str) -> list[int | None]:
        """Add `layer` to `section`, and return the nodes of its effective weight and its bias."""
        prefix = f"{_SECTION_PREFIXES[section]}.{len(self.layers[section])}"
        self.layers[section].append(layer)
        indices = {
            name: self.graph.add_node(Node("weight", [], {"key": f"{prefix}.{name}"}, module))
            for name in layer.state_dict()
        }
        weight = indices["weight"]
        if "gain" in indices:
            weight = self.graph.add_node(Node("mul", [weight, indices["gain"]], {}, module))
        return [weight, indices.get("bias")]


def build_trainable_network(graph_json: Json, tensors: dict[str, Tensor]) -> TrainableNetwork:
    """Move each convolution's tensors into `ConvWeights`. Idempotent, so training can resume."""
    source_graph = Graph.from_json(graph_json)
    nodes, layers = list(source_graph.nodes), {}
    for index in range(len(nodes)):
        if conv := _extract_conv(source_graph, index, tensors):
            nodes[index], layers[index] = conv
    # The backbone consists of the ancestors of the first upsampling node.
    upsample_nodes = [index for index, node in enumerate(nodes) if node.op == "interpolate"]
    backbone_nodes = find_ancestors(nodes, upsample_nodes[:1] or source_graph.output_indices)
    strides = _compute_strides(source_graph)

    network = TrainableNetwork({section: [] for section in _SECTION_PREFIXES})
    new_indices: dict[int, int] = {}
    for index in find_ancestors(nodes, source_graph.output_indices):
        node = nodes[index]
        node = replace(node, inputs=[None if i is None else new_indices[i] for i in node.inputs])
        if index in layers:
            section = "predictors" if index in source_graph.output_indices else "neck"
            if section == "neck" and index in backbone_nodes:
                section = "stem" if strides[index] <= _MAX_STEM_STRIDE else "stages"
            node.inputs += network.add_weights(layers[index], section, node.module)
        elif node.op == "weight":
            network.constants.append(tensors[node.attributes["key"]])
            node.attributes = {"key": f"constants.{len(network.constants) - 1}"}
        new_indices[index] = network.graph.add_node(node)

    for name, index in source_graph.outputs:
        network.graph.outputs.append((name, new_indices[index]))
        if name == "classes":
            if index not in layers or nodes[index].attributes.get("groups", 1) != 1:
                raise ValueError(
                    "the model cannot be trained: its class logits must come directly from a "
                    f"convolution with groups=1, but come from {nodes[index].module}"
                )
            network.class_layers.append(layers[index])
    return network


def _compute_strides(graph: Graph) -> list[int]:
    """Return each node's cumulative stride. Strides after the first upsampling are not valid."""
    strides: list[int] = []
    for node in graph.nodes:  # "block" is the block size of space_to_depth.
        stride = node.attributes.get("stride", [node.attributes.get("block", 1)])[0]
        strides.append(stride * max((strides[index] for index in node.input_indices), default=1))
    return strides


def _extract_conv(
    graph: Graph, index: int, tensors: dict[str, Tensor]
) -> tuple[Node, ConvWeights] | None:
    """Split a convolution into a node with only its data input, and its weights.

    A graph output that is a channel slice of a convolution becomes a separate convolution.
    """
    node, channels, is_output = graph.nodes[index], slice(None), index in graph.output_indices
    if is_output and node.op == "narrow":
        start = node.attributes["start"]
        channels = slice(start, start + node.attributes["length"])
        node = graph.nodes[node.named_inputs["input"]]
        if node.attributes.get("groups", 1) != 1:
            return None
    if node.op != "conv2d":
        return None

    def read_tensor(weight_index: int) -> Tensor:
        return tensors[graph.nodes[weight_index].attributes["key"]][channels]

    inputs, gain = node.named_inputs, None
    weight_node = graph.nodes[inputs["weight"]]
    if weight_node.op == "mul":  # This pass has already been applied.
        weight, gain = map(read_tensor, weight_node.input_indices)
    else:
        weight = read_tensor(inputs["weight"])
    if gain is None and not is_output:
        norms = torch.linalg.vector_norm(weight, dim=(1, 2, 3), keepdim=True)
        # The gain is a power of two, so weight * gain reproduces the exported weight exactly.
        gain = norms.log2().round().nan_to_num(0, 0, 0).clamp(-60, 60).exp2()
        weight = weight / gain
    bias = read_tensor(inputs["bias"]) if "bias" in inputs else None
    return replace(node, inputs=[inputs["input"]]), ConvWeights(weight, bias, gain)
