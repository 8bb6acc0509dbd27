"""Convert a checkpoint, an ONNX file or a transformers model to a model file."""

import argparse
import pkgutil
import re
import runpy
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nopad import _C
from nopad._cli.onnx_conversion import ONNX_OPTIONS, convert_onnx
from nopad._models.conversion import from_torchvision
from nopad._models.query.library import is_transformers_checkpoint
from nopad._models.query.model import load_transformers_model
from nopad._models.torchvision_types import TorchvisionModel
from nopad._models.wrapped import WrappedModel
from nopad._serialization.files import check_model_path, serialize_model_file, to_model_file
from nopad._serialization.onnx_import import is_onnx
from nopad._serialization.torch_files import read_torch_file
from nopad._training.architectures import (
    BUILDERS,
    build_detector,
    freeze_norms,
    restore_ssdlite_tail,
)
from nopad._training.checkpoint import CHECKPOINT_FORMAT
from nopad._training.output_directory import LAST_FILE
from nopad._utils.arguments import (
    MAX_SIZE_HELP,
    parse_non_negative_float,
    parse_positive_int,
    read_class_names,
)
from nopad._utils.input_arguments import add_input_flags
from nopad._utils.outputs import open_checked_output, print_line, reserve_stdout

Weights = dict[str, Tensor]

_SUBMODULES = ("backbone.", "rpn.", "roi_heads.", "head.")
# The weight of each architecture's classifier, and its anchors per cell in torchvision's builders.
_CLASSIFIERS = {
    "rcnn": ("roi_heads.box_predictor.cls_score.weight", 1),
    "retinanet": ("head.classification_head.cls_logits.weight", 9),
    "fcos": ("head.classification_head.cls_logits.weight", 1),
    "ssd300": ("head.classification_head.module_list.0.weight", 4),
    "ssdlite": ("head.classification_head.module_list.0.1.weight", 6),
}
_KEYPOINT_BIAS = "roi_heads.keypoint_predictor.kps_score_lowres.bias"

_STATE_DICT_OPTIONS = ("arch", "constructor", "norm_eps", "prefix", "size_divisible")

_FULL_TAIL_CHANNELS = 960  # The channel count of MobileNetV3's last layer, which SSDlite may halve.

# Below this variance, a norm's epsilon changes its output by more than 0.1%.
_SMALL_VARIANCE = 5e-3


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint",
        help="a state_dict, a checkpoint that contains one, an ONNX file, "
        "or a Hub name or directory of a transformers model",
    )
    add("--output", type=Path, required=True, metavar="FILE", help="the model file to write")
    builder_flags = parser.add_mutually_exclusive_group()
    builder_flags.add_argument(
        "--arch",
        choices=BUILDERS,
        metavar="NAME",
        help=f"the builder that made the model, with default anchors: {', '.join(BUILDERS)}",
    )
    builder_flags.add_argument(
        "--constructor",
        metavar="FILE.py:FUNCTION",
        help="or MODULE:FUNCTION; it takes no arguments and returns the model as it was trained",
    )
    add(
        "--class-names",
        nargs="+",
        metavar="NAME",
        help="names in label order, or a file of names; torchvision's label 0 is the background",
    )
    add(
        "--class-agnostic-nms",
        action="store_true",
        default=None,
        help="for an ONNX file: a box suppresses those of other classes too",
    )
    add_input_flags(parser)
    add("--min-size", type=parse_positive_int, metavar="N", help="(default: the model's)")
    add("--max-size", type=parse_positive_int, metavar="N", help=MAX_SIZE_HELP)
    eps_help = "the epsilon of frozen norms, with --arch (default: 1e-5; required if it matters)"
    add("--norm-eps", type=parse_non_negative_float, metavar="X", help=eps_help)
    add("--prefix", help="the prefix of the keys to load, if the file has several models")
    divisible_help = "round image sizes up to a multiple of N; 1 for none (default: the model's)"
    add("--size-divisible", type=parse_positive_int, metavar="N", help=divisible_help)


def run(args: argparse.Namespace) -> int:
    check_model_path(args.output)
    # The output must not overwrite any input, including a file of class names.
    class_list_files = [Path(value) for value in args.class_names or () if Path(value).is_file()]
    args.class_names = args.class_names and read_class_names(args.class_names)
    name, args.checkpoint = args.checkpoint, Path(args.checkpoint)
    contents, summary = _convert_onnx(args) if is_onnx(name) else _convert_torch(args, name)
    # --constructor may have imported any loaded module, so their source files are inputs too.
    sources = [getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.values()]
    sources.append((args.constructor or "").rpartition(":")[0])
    # Skip empty names, because Path("") is the working directory.
    files = [args.checkpoint, *(Path(x) for x in sources if isinstance(x, str) and x)]
    with reserve_stdout(args.output):
        with open_checked_output(args.output, _C.FileType.MODEL, files + class_list_files) as write:
            write(contents)
        print_line(f"Wrote {args.output}.{summary}")
    return 0


def _convert_torch(args: argparse.Namespace, name: str) -> tuple[bytes, str]:
    """Return the model file, and a summary to print."""
    _reject_flags(args, f"{name} is not an ONNX file", *ONNX_OPTIONS)
    if has_config := is_transformers_checkpoint(
        name
    ):  # a Hub name or directory of a transformers model
        _reject_flags(args, f"{name} includes a config", *_STATE_DICT_OPTIONS)
    model = load_transformers_model(name) if has_config else _load_torchvision_model(args)
    model.set_resize_limits(args.min_size and [args.min_size], args.max_size)
    summary = "" if has_config else _summarize_settings(model)
    return serialize_model_file(to_model_file(model, args.class_names)), summary


def _convert_onnx(args: argparse.Namespace) -> tuple[bytes, str]:
    _reject_flags(args, f"{args.checkpoint} includes the architecture", *_STATE_DICT_OPTIONS)
    _reject_flags(args, "set the size of an ONNX model in Detector", "min_size", "max_size")
    options = {name: getattr(args, name) for name in ONNX_OPTIONS}
    return convert_onnx(args.checkpoint, args.class_names, options)


def _reject_flags(args: argparse.Namespace, reason: str, *names: str) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise ValueError(f"{reason}: drop --{name.replace('_', '-')}")


def _summarize_settings(model: TorchvisionModel) -> str:
    generator = model.get_anchor_generator()
    anchors = generator and (getattr(generator, "sizes", None) or generator.scales)
    return (
        " A state_dict does not store these settings, so check them: "
        f"short side {model.transform.min_size[-1]}, long side {model.transform.max_size}, "
        f"anchors {anchors}."
    )


def _load_torchvision_model(args: argparse.Namespace) -> Any:
    tensors = dict(_flatten_tensors(_read_weights(args.checkpoint)))
    if not args.arch and not args.constructor:
        raise ValueError(f"{args.checkpoint}: weights need --arch or --constructor")
    weights = _select_model(args.checkpoint, tensors, args.prefix)
    model = _run_constructor(args.constructor) if args.constructor else _build_arch(args, weights)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        details = "\n".join(line[:300] for line in str(error).splitlines()[1:6])
        name = args.arch or args.constructor
        raise ValueError(f"{args.checkpoint} does not match {name}:\n{details}") from error
    if args.constructor and args.norm_eps is not None:
        print("--norm-eps is not used: the constructor sets the epsilon.", file=sys.stderr)
    if not isinstance(model, WrappedModel):
        return from_torchvision(model, args.size_divisible)
    if args.size_divisible:
        model.size_divisible = args.size_divisible
    return model


def _read_weights(file: Path) -> object:
    if file.is_dir():
        raise ValueError(f"{file} is a directory without a config.json: pass the weights file")
    if file.suffix == ".safetensors" and file.is_file():
        return _read_safetensors(file)
    contents = read_torch_file(file)
    if isinstance(contents, dict) and contents.get("format") == CHECKPOINT_FORMAT:
        raise ValueError(f"{file} is from nopad train, whose {LAST_FILE} needs no conversion")
    return contents


def _read_safetensors(file: Path) -> Weights:
    if file.with_name("config.json").is_file():
        raise ValueError(f"{file} belongs to a transformers model: pass its directory")
    try:
        with safe_open(file, "pt") as contents:
            if (contents.metadata() or {}).get("format") == "nopad":
                raise ValueError(f"{file} is a model file already, and needs no conversion")
            return {key: contents.get_tensor(key) for key in contents.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{file}: {error}") from error


def _flatten_tensors(
    contents: object, prefix: str = "", depth: int = 8
) -> Iterator[tuple[str, Tensor]]:
    if isinstance(contents, Tensor):
        yield prefix[:-1], contents
    elif isinstance(contents, Mapping) and depth > 0:
        for key, value in contents.items():
            yield from _flatten_tensors(value, f"{prefix}{key}.", depth - 1)


def _select_model(file: Path, tensors: Weights, requested: str | None) -> Weights:
    """Return one model's weights, without the prefix from DDP, torch.compile, EMA or Lightning."""
    matches = (re.match(r"(|.*?\.)backbone\.", key) for key in tensors)
    backbone_prefixes = dict.fromkeys(match[1] for match in matches if match)
    matches = (re.match(r"(|.*?\.)(roi_heads|head)\.", key) for key in tensors)
    head_prefixes = {match[1] for match in matches if match}
    if not (prefixes := [prefix for prefix in backbone_prefixes if prefix in head_prefixes]):
        raise ValueError(f"{file} contains no R-CNN or one-stage detector (a backbone and a head)")
    chosen = [prefix for prefix in prefixes if prefix.rstrip(".") == (requested or "").rstrip(".")]
    if requested is None and len(prefixes) == 1:
        chosen = prefixes
    if not chosen:
        raise ValueError(f"{file}: choose a --prefix among {', '.join(map(repr, prefixes))}")
    starts = tuple(chosen[0] + submodule for submodule in _SUBMODULES)
    return {key.removeprefix(chosen[0]): tensors[key] for key in tensors if key.startswith(starts)}


def _build_arch(args: argparse.Namespace, weights: Weights) -> Any:
    keypoint_count = len(weights.get(_KEYPOINT_BIAS, [0]))
    weight_key, anchors = next(entry for name, entry in _CLASSIFIERS.items() if name in args.arch)
    if weight_key not in weights:
        raise ValueError(f"{args.checkpoint} does not match {args.arch}: {weight_key} is missing")
    class_count = len(weights[weight_key]) // anchors
    model = build_detector(args.arch, class_count, keypoint_count, pretrained=False)
    has_full_tail = any(tensor.shape[:1] == (_FULL_TAIL_CHANNELS,) for tensor in weights.values())
    if args.arch.startswith("ssdlite") and has_full_tail:
        restore_ssdlite_tail(model)
    if "ssd" not in args.arch and not any(key.endswith("num_batches_tracked") for key in weights):
        freeze_norms(model.backbone.body, _infer_norm_eps(args, weights))
    return model


def _infer_norm_eps(args: argparse.Namespace, weights: Weights) -> float:
    if args.norm_eps is not None:
        return float(args.norm_eps)
    variances = (value.min() for key, value in weights.items() if key.endswith("running_var"))
    # torchvision sets the epsilon to 0 as it loads these builders' COCO weights.
    may_be_zero = args.arch.endswith("resnet50_fpn") and not args.arch.startswith("fcos")
    if may_be_zero and 0 < min(variances, default=1) < _SMALL_VARIANCE:
        raise ValueError(
            f"{args.checkpoint} does not store the norms' epsilon, which affects the results: pass "
            "--norm-eps 0 if training began from torchvision's COCO weights, else --norm-eps 1e-5"
        )
    return 1e-5


def _run_constructor(name: str) -> Any:
    location, _, function = name.rpartition(":")
    # As when Python runs a script, the code can import modules from its directory.
    sys.path.insert(0, str(Path(location).parent))
    try:
        is_file = location.endswith(".py")
        model = (runpy.run_path(location)[function] if is_file else pkgutil.resolve_name(name))()
    except Exception as error:
        raise ValueError(f"--constructor {name}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.pop(0)
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"--constructor {name} returned {type(model).__name__}, not a model")
    return model
