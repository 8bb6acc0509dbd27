"""Counts kernel launches and host synchronizations, on a real GPU or under mock_gpu.py."""

import ctypes
import math
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

_ALLOCATION_OPS = (
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
)
_OPS_WITHOUT_LAUNCH = (*_ALLOCATION_OPS, aten._unsafe_view, aten.set_)
_DATA_DEPENDENT_OPS = (aten.nonzero, aten.masked_select, aten._unique2, aten.equal)
_INDEXING_OPS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)

_FOREACH_TENSORS_PER_LAUNCH = 48

# The CUDA emulator in tests/cuda_on_host counts nopad's launches. This is None on a real GPU.
_get_launch_count = getattr(ctypes.CDLL(None), "nopad_host_launch_count", None)


def _has_cuda_tensor(*values):
    return any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in tree_leaves(values))


class GpuCosts(TorchDispatchMode):
    """Counts `launches` and host `syncs` per operator. An ATen operator counts as one launch."""

    def __init__(self):
        super().__init__()
        self.launches, self.syncs = Counter(), Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        launch_count_before = _get_launch_count() if _get_launch_count else 0
        result = function(*args, **kwargs)
        op, name = function.overloadpacket, str(function.overloadpacket)
        if (
            function.is_view
            or op in _OPS_WITHOUT_LAUNCH
            or not _has_cuda_tensor(args, kwargs, result)
        ):
            return result
        if function.namespace == "nopad" and _get_launch_count:
            self.launches[name] += _get_launch_count() - launch_count_before
        elif name.startswith("aten._foreach"):
            self.launches[name] += math.ceil(len(args[0]) / _FOREACH_TENSORS_PER_LAUNCH)
        elif op is aten.convolution_backward:
            self.launches[name] += sum(args[-1])  # one for each gradient in output_mask
        else:
            self.launches[name] += 1
        if sync_count := _count_syncs(op, args, kwargs, result):
            self.syncs[name] += sync_count
        return result


def _count_syncs(op, args, kwargs, result):
    if op is aten._local_scalar_dense or op in _DATA_DEPENDENT_OPS:
        return 1
    if op is aten._to_copy:
        return args[0].is_cuda != result.is_cuda and not kwargs.get("non_blocking")
    if op is aten.copy_:
        return args[0].is_cuda != args[1].is_cuda and args[1].dim() > 0 and not any(args[2:])
    if op in _INDEXING_OPS:
        indices = [index for index in args[1] if index is not None]
        return sum(index.is_cpu or index.dtype == torch.bool for index in indices)
    return 0
