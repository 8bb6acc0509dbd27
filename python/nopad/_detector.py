import operator
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor

from nopad import _C
from nopad._batches.image_batch import ImageBatch, to_image_batch
from nopad._data.class_names import fold_text
from nopad._engine import Engine, Precision, make_native_options
from nopad._images.inputs import ImageLike, convert_all_to_chw, convert_to_float, is_single_image
from nopad._serialization.onnx_import import is_onnx
from nopad._utils.arguments import read_class_names
from nopad._utils.paths import PathLike

_DECODE_CHUNK_SIZE = 16  # The number of images that are decoded into one batch.
# On the CPU, copying an image of this size into a batch costs more than batching saves.
_MIN_LARGE_IMAGE_ELEMENTS = 3 << 21


class Detector(Engine[_C.Detector]):
    """The C++ inference engine. Multiple threads may call one instance concurrently.

    `model` is a model file or its bytes, a YOLO ONNX export, the name of a torchvision COCO model
    such as "fasterrcnn_resnet50_fpn", a transformers Hub name or directory, or a wrapped model,
    whose weights are copied. The default is a small person detector. See docs/python.md.
    """

    _native_type = _C.Detector

    def __init__(
        self,
        model: PathLike | bytes | torch.nn.Module | _C.ModelFile | None = None,
        *,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        precision: Precision = "exact",
        threads: int | None = None,
        batch_pixels: int | None = None,
        compact_masks: bool | None = None,
        score_threshold: float | None = None,
        nms_threshold: float | None = None,
        min_size: int | None = None,
        max_size: int | None = None,
        tile: int | None = None,
        detections_per_image: int | None = None,
        class_names: PathLike | Iterable[str] | None = None,
        classes: str | int | Iterable[str | int] | None = None,
        class_agnostic_nms: bool | None = None,
        mean: float | Iterable[float] | None = None,
        std: float | Iterable[float] | None = None,
        channel_order: Literal["rgb", "bgr"] | None = None,
    ) -> None:
        if isinstance(class_names, str | os.PathLike):
            if not Path(class_names).exists() or Path(class_names).is_dir():
                raise ValueError(f"class_names must be a list or a file, got {class_names!r}")
            class_names = read_class_names([os.fspath(class_names)])
        self.settings = {
            "device": device,
            "precision": precision,
            "dtype": dtype,
            "threads": threads,
            "batch_pixels": batch_pixels,
            "compact_masks": compact_masks,
            "score_threshold": score_threshold,
            "nms_threshold": nms_threshold,
            "min_size": min_size,
            "max_size": max_size,
            "tile": tile,
            "detections_per_image": detections_per_image,
            "class_names": _parse_list_option("class_names", class_names),
            "classes": _parse_list_option("classes", classes),
            "class_agnostic_nms": class_agnostic_nms,
            "mean": _parse_list_option("mean", mean),
            "std": _parse_list_option("std", std),
            "channel_order": channel_order,
        }
        options = make_native_options(self.settings)
        if model is None:
            model = _C.default_model_path()
        elif is_onnx(model):
            self._open_onnx(Path(model), "detector", options, self.settings["class_names"])
            return
        elif isinstance(model, str | Path) and not Path(model).is_file():
            # This import and the next load torchvision, which a model file does not need.
            from nopad._models.pretrained import load_named_model

            model = load_named_model(model) or model
        if isinstance(model, torch.nn.Module):
            from nopad._serialization.files import to_model_file

            model = to_model_file(model)
        self._open(model if isinstance(model, bytes | _C.ModelFile) else Path(model), options)

    def _open(self, model: Path | bytes | _C.ModelFile, options: _C.DetectorOptions) -> None:
        super()._open(model, options)
        classes = self.settings.get("classes") or []
        names = [name for name in classes if isinstance(name, str)]
        try:
            labels = [operator.index(label) for label in classes if not isinstance(label, str)]
        except TypeError:
            raise TypeError(f"classes must be names or integer labels, got {classes}") from None
        # An empty list selects all classes.
        self.selected_labels = labels + _C.find_class_labels(names, self.native, fold_text)
        self.native = self.native.with_labels(self.selected_labels)

    def __call__(
        self,
        images: ImageBatch | ImageLike | Iterable[ImageLike],
        *,
        score_threshold: float | None = None,
    ) -> list[dict[str, Tensor]]:
        """Return a dict of detections for each image, in torchvision's format.

        An image is a path, an encoded image as bytes or a binary file, a PIL image, an RGB array
        [H, W, C], or an RGB tensor [C, H, W] that is uint8 in [0, 255] or float in [0, 1].
        """
        native = self.native
        if score_threshold is not None:
            native = native.with_score_threshold(score_threshold)
        return self._call_with_thread_limit(lambda: self._detect(native, images))

    def _detect(
        self, native: _C.Detector, images: ImageBatch | ImageLike | Iterable[ImageLike]
    ) -> list[dict[str, Tensor]]:
        if is_single_image(images):
            inputs = [cast(ImageLike, images)]
        elif isinstance(images, ImageBatch | Tensor):
            return native(to_image_batch(images))
        else:
            inputs = list(cast(Iterable[ImageLike], images))
        arrays = [image for image in inputs if isinstance(image, np.ndarray)]
        if len(arrays) == len(inputs) and (results := native.try_detect_in_place(arrays)):
            return results
        return [result for batch in self._make_batches(inputs) for result in native(batch)]

    def _make_batches(self, inputs: list[ImageLike]) -> Iterator[ImageBatch]:
        device = self.settings["device"]
        if len(tensors := [image for image in inputs if isinstance(image, Tensor)]) == len(inputs):
            yield _pack_images(tensors)
            return
        decoded = convert_all_to_chw(inputs, self.native.channel_count(), self.white)
        for chunk in _split_into_chunks(decoded, torch.device(device).type == "cpu"):
            if len({image.device for image in chunk}) > 1:
                chunk = [image.to(device) for image in chunk]
            has_floats = any(image.is_floating_point() for image in chunk)
            yield _pack_images(list(map(convert_to_float, chunk)) if has_floats else chunk)

    @property
    def class_names(self) -> list[str]:
        """The name of each label. In torchvision's models, label 0 is the background."""
        return [category.name for category in self.native.categories()]

    @property
    def category_ids(self) -> list[int | str]:
        """The id that each label had in the training data."""
        return [category.id for category in self.native.categories()]

    @property
    def best_threshold(self) -> float | None:
        """The score threshold with the best F1 on the validation set, if training stored one."""
        return self.native.best_threshold()

    @property
    def white(self) -> float | None:
        """The pixel value that maps to 1.0, if the model was trained on high-bit-depth images."""
        return self.native.white()

    @property
    def skeleton(self) -> list[list[int]]:
        """The pairs of keypoint indices that `draw` connects."""
        return self.native.skeleton()


def _split_into_chunks(images: Iterable[Tensor], isolates_large: bool) -> Iterator[list[Tensor]]:
    """Yield consecutive images. With `isolates_large`, a large image gets its own chunk."""
    chunk: list[Tensor] = []
    for image in images:
        is_isolated = isolates_large and image.numel() >= _MIN_LARGE_IMAGE_ELEMENTS
        if is_isolated and chunk:
            yield chunk
            chunk = []
        chunk.append(image)
        if is_isolated or len(chunk) == _DECODE_CHUNK_SIZE:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _pack_images(images: list[Tensor]) -> ImageBatch:
    """Return `ImageBatch.from_list(images)`, but as a view of a single channels-last image."""
    has_one_image = len(images) == 1 and images[0].dim() == 3
    if has_one_image and (pixels := images[0].permute(1, 2, 0)).is_contiguous():
        return ImageBatch(pixels.flatten(0, 1), [(pixels.shape[0], pixels.shape[1])])
    return ImageBatch.from_list(images)


def _parse_list_option(option: str, values: object) -> list[object] | None:
    """Convert the value of a list option. A single name or number becomes a one-element list."""
    if values is None:
        return None
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    if not (items := list(values)):
        raise ValueError(f"{option} must not be empty: pass None for the default")
    return items
