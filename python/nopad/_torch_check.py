"""Imports torch before the extension, and checks that its version matches the build's."""

import torch

from nopad._build import TORCH_VERSION

if str(torch.__version__) != TORCH_VERSION:
    raise ImportError(
        f"nopad was built for torch {TORCH_VERSION}, but this is torch {torch.__version__}. "
        "Rebuild nopad: pip install --force-reinstall --no-deps --no-cache-dir <nopad's source>"
    )
