"""Adapters: ragged replacements for module methods that compute with a feature map's size.

An adapter has the signature of the method that it replaces, but receives ragged batches for its
`Tensor` arguments, in eager mode and in tracing. A call on dense tensors runs the original method.
"""

from nopad._tracing.adapters import attention, convolutional, swin, vit  # noqa: F401
from nopad._tracing.adapters.registry import install_adapters, is_adapted, remove_adapters

__all__ = ["install_adapters", "is_adapted", "remove_adapters"]
