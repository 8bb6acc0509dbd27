"""The functions that serialize and rebuild each family (class of detector architectures)."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from nopad._graph import Json
from nopad._models import dense_config, rcnn_config
from nopad._models.conversion import from_torchvision
from nopad._models.model import Model
from nopad._models.wrapped import WrappedModel
from nopad._models.yolo.model import YoloModel
from nopad._serialization.layers import build_layers
from nopad._serialization.query import build_query_model, describe_query_model
from nopad._serialization.subgraphs import ModelDescription, describe_wrapped_model


@dataclass(frozen=True)
class FamilySerializer:
    describe: Callable[[Any], ModelDescription]  # Takes the family's subclass of `Model`.
    build: Callable[[Json, list[Json], Json, dict[str, Tensor]], Model]


def _build_wrapped(
    build_torchvision_model: Callable[[Json, dict[str, nn.Module]], nn.Module],
    config: Json,
    modules: list[Json],
    graphs: Json,
    state: dict[str, Tensor],
) -> Model:
    source = build_torchvision_model(config, build_layers(modules, graphs, state))
    tensor_roles = (entry for graph in graphs.values() for entry in graph.get("tensors", ()))
    # The role "other" marks a tensor that a graph reads but that is not in the state_dict.
    graph_only_keys = {key for key, role in tensor_roles if role == "other"}
    source.load_state_dict(
        {k: v for k, v in state.items() if k not in graph_only_keys}, assign=True
    )
    model: WrappedModel = from_torchvision(source)
    if config["anchors_at_true_strides"]:  # The strides are stored, not derived from padded sizes.
        model.size_divisible = 1
        strides = {level["name"]: tuple(level["stride"]) for level in config["levels"]}
        model.backbone_info.restore_strides(strides)
    rcnn_config.drop_default_strides(model, model.backbone_info.strides)
    return model


def _describe_yolo(model: YoloModel) -> ModelDescription:
    graphs = {"network": {"inference": json.loads(model.graph_json)}}
    return ModelDescription(model.count_classes(), graphs, tensors=model.state_dict(keep_vars=True))


def _build_yolo(config: Json, modules: list[Json], graphs: Json, state: dict[str, Tensor]) -> Model:
    return YoloModel(config, graphs["network"]["inference"], state)


SERIALIZERS = {
    "rcnn": FamilySerializer(
        describe_wrapped_model, partial(_build_wrapped, rcnn_config.build_model)
    ),
    "dense": FamilySerializer(
        describe_wrapped_model, partial(_build_wrapped, dense_config.build_model)
    ),
    "query": FamilySerializer(describe_query_model, build_query_model),
    "yolo": FamilySerializer(_describe_yolo, _build_yolo),
}
