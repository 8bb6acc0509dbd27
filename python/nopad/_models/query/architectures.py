"""The architectures that `from_transformers` supports, and checks for unsupported changes.

`source` is the user's transformers model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from nopad._batches.image_batch import ImageBatch
from nopad._models.override_checks import check_uncalled_hooks, make_module_error
from nopad._models.query.detr import run_deformable_detr, run_detr, run_table_transformer
from nopad._models.query.forward import ForwardContext, Outputs
from nopad._models.query.rf_detr import run_rf_detr
from nopad._models.query.rt_detr import run_rt_detr
from nopad._tracing.adapters.registry import find_replaced_members

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


@dataclass(frozen=True)
class Architecture:
    run: Callable[["PreTrainedModel", ImageBatch, ForwardContext], Outputs]
    bypassed_modules: str  # Space-separated submodules whose `forward` is replaced by `run`.
    get_size_multiple: Callable[["PreTrainedConfig"], int] = lambda config: 1
    detection_limit: int | None = None  # None means one detection for each query.
    has_softmax: bool = False  # Class scores use a softmax instead of a sigmoid.


def _get_max_stride(config: "PreTrainedConfig") -> int:
    return int(max(config.feat_strides))


def _get_vit_size_multiple(config: "PreTrainedConfig") -> int:
    return int(config.backbone_config.patch_size * config.backbone_config.num_windows)


_DETR_MODULES = "backbone position_embedding encoder decoder"
_TABLE_MODULES = "backbone backbone.conv_encoder backbone.position_embedding encoder decoder"
_D_FINE_MODULES = "backbone decoder decoder.integral"
ARCHITECTURES = {
    "DetrForObjectDetection": Architecture(run_detr, _DETR_MODULES, has_softmax=True),
    "TableTransformerForObjectDetection": Architecture(
        run_table_transformer, _TABLE_MODULES, has_softmax=True
    ),
    "DeformableDetrForObjectDetection": Architecture(
        run_deformable_detr, _DETR_MODULES, detection_limit=100
    ),
    "RTDetrForObjectDetection": Architecture(run_rt_detr, "backbone decoder", _get_max_stride),
    "RTDetrV2ForObjectDetection": Architecture(run_rt_detr, "backbone decoder", _get_max_stride),
    "DFineForObjectDetection": Architecture(run_rt_detr, _D_FINE_MODULES, _get_max_stride),
    "RfDetrForObjectDetection": Architecture(
        run_rf_detr, "backbone decoder", _get_vit_size_multiple
    ),
}
_BYPASSED_FUNCTIONS = "distance2bbox refine_bboxes encode_sinusoidal_position_embedding"


def get_architecture_name(source: object) -> str:
    """Return the name of the transformers class that `source` is an instance of."""
    for cls in type(source).__mro__:
        if cls.__name__ in ARCHITECTURES and cls.__module__.startswith("transformers."):
            return cls.__name__
    raise make_module_error(
        "the model", source, f"expected one of transformers' {', '.join(ARCHITECTURES)}"
    )


def check_config(source: "PreTrainedModel") -> None:
    config, backbone = source.config, getattr(source.config, "backbone_config", None)
    is_table_transformer = config.model_type == "table-transformer"
    is_sine = getattr(config, "position_embedding_type", "sine") == "sine"
    is_last_layer = getattr(config, "eval_idx", -1) in (-1, config.decoder_layers - 1)
    has_windows = getattr(backbone, "num_windows", 1) > 1
    unsupported = {
        "position_embedding_type other than sine": not is_sine,
        "layerdrop": is_table_transformer
        and (config.encoder_layerdrop or config.decoder_layerdrop),
        "learn_initial_query": getattr(config, "learn_initial_query", False),
        "use_focal_loss=False": not getattr(config, "use_focal_loss", True),
        "eval_idx before the last layer": not is_last_layer,
        "drop_path_rate with windows": has_windows and getattr(backbone, "drop_path_rate", 0),
    }
    for setting, is_used in unsupported.items():
        if is_used:
            raise make_module_error("the model", source, f"{setting} is not supported")


def check_overrides(source: nn.Module) -> None:
    bypassed = ARCHITECTURES[get_architecture_name(source)].bypassed_modules.split()
    for path in ("", "model", *(f"model.{name}" for name in bypassed)):
        module, name = source.get_submodule(path), path or "the source model"
        for member in find_replaced_members(module, "transformers", _BYPASSED_FUNCTIONS):
            raise make_module_error(
                name, module, f"{member} has been replaced, and would not be called"
            )
        check_uncalled_hooks(name, module)
