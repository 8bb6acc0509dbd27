from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from nopad import _C
from nopad._batches.image_batch import ImageBatch
from nopad._engine import Engine, Precision, make_native_options
from nopad._serialization.onnx_import import is_onnx
from nopad._utils.paths import PathLike


class Network(Engine[_C.Network]):
    """Runs a convolutional network on images of any size, with no resizing or box decoding.

    `model` is an ONNX file, a model file that `nopad convert` created from one, or the bytes of
    such a model file. The options are the same as `Detector`'s.
    """

    _native_type = _C.Network

    def __init__(
        self,
        model: PathLike | bytes,
        *,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        precision: Precision = "exact",
        threads: int | None = None,
        batch_pixels: int | None = None,
    ) -> None:
        self.settings = {"device": device, "dtype": dtype, "precision": precision}
        self.settings |= {"threads": threads, "batch_pixels": batch_pixels}
        options = make_native_options(self.settings)
        if is_onnx(model):
            self._open_onnx(Path(model), "network", options)
        else:
            self._open(model if isinstance(model, bytes) else Path(model), options)

    def __call__(self, images: ImageBatch | Iterable[Tensor]) -> list[list[Tensor]]:
        """Run float images [C, H, W]. `result[i][j]` is output j of image i, with batch size 1."""
        return self._call_with_thread_limit(
            lambda: self.native(
                images if isinstance(images, ImageBatch) else ImageBatch.from_list(images)
            )
        )

    @property
    def output_names(self) -> list[str]:
        return self.native.output_names()
