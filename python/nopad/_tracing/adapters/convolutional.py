"""Ragged `forward` methods for timm's layers with "same" padding, and for SyncBatchNorm."""

from typing import TYPE_CHECKING

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from nopad._batches.dispatch import TorchFunction, get_active_tracer
from nopad._batches.functions import pad_same
from nopad._batches.image_batch import ImageBatch
from nopad._tracing.adapters.registry import register_adapter

if TYPE_CHECKING:
    from timm.layers import AvgPool2dSame, Conv2dSame, MaxPool2dSame


@register_adapter("timm.layers.conv2d_same.Conv2dSame.forward")
def _forward_same_conv(conv: "Conv2dSame", input: Tensor) -> Tensor:
    padded = pad_same(input, conv.kernel_size, conv.stride, conv.dilation)
    return F.conv2d(padded, conv.weight, conv.bias, conv.stride, 0, conv.dilation, conv.groups)


@register_adapter("timm.layers.pool2d_same.MaxPool2dSame.forward")
def _forward_same_max_pool(pool: "MaxPool2dSame", input: Tensor) -> Tensor:
    padded = pad_same(input, pool.kernel_size, pool.stride, pool.dilation, is_lowest=True)
    return F.max_pool2d(padded, pool.kernel_size, pool.stride, 0, pool.dilation, pool.ceil_mode)


@register_adapter("timm.layers.pool2d_same.AvgPool2dSame.forward")
def _forward_same_avg_pool(pool: "AvgPool2dSame", input: Tensor) -> Tensor:
    def average(features: Tensor) -> Tensor:
        padded = pad_same(features, pool.kernel_size, pool.stride, 1)
        return F.avg_pool2d(padded, pool.kernel_size, pool.stride, 0, pool.ceil_mode)

    # x ** 0 is a channel of ones, whose average is the fraction of a window that is not padding.
    return average(input) if pool.count_include_pad else average(input) / average(input[:, :1] ** 0)


@register_adapter("torch.nn.modules.batchnorm.SyncBatchNorm.forward")
def _forward_sync_batch_norm(norm: nn.SyncBatchNorm, input: ImageBatch) -> object:
    """Run as a BatchNorm2d, unless the statistics are synchronized or `forward` is overridden."""
    forward: TorchFunction = type(norm).forward
    is_overridden = forward is not nn.SyncBatchNorm.forward
    is_distributed = norm.training and dist.is_available() and dist.is_initialized()
    needs_sync = is_distributed and dist.get_world_size(norm.process_group) > 1
    if get_active_tracer() or not (needs_sync or is_overridden):
        # Call a subclass's `forward`, because it may add an activation, as timm's does.
        local_forward: TorchFunction = forward if is_overridden else nn.BatchNorm2d.forward
        return local_forward(norm, input)
    # Synchronization uses an autograd.Function, which cannot take an ImageBatch.
    if input.is_cuda:
        return input.with_values(forward(norm, input.values))
    # The CPU kernel is more accurate with the channels first.
    return input.with_values(forward(norm, input.values.T.contiguous()[None])[0].T)
