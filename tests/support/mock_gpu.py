"""A mock GPU, for a Python process started by `build/on-mock-gpu`.

A MockTensor reports the device cuda:0, so the CUDA branches of nopad and of torch's Python code
run. Its data is in host memory. nopad's CUDA kernels run in the CPU emulator of tests/cuda_on_host,
and ATen operators use their CPU kernels. Mixing CPU and mock tensors raises, as on a real GPU.
"""

import ctypes

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
GPU = torch.device("cuda", 0)

_INDEXING_OPS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class MockTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, host.shape, dtype=host.dtype, device=GPU, **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _dispatch(function, args, dict(kwargs or {}))

    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner_tensors, *_):
        return MockTensor(inner_tensors["host"])

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __repr__(self):
        return f"MockTensor({self.host})"

    def tolist(self):
        return self.detach().cpu().tolist()


class MockGpu(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _dispatch(function, args, dict(kwargs or {}))


def _check_devices(function, args, kwargs):
    if function.overloadpacket in _INDEXING_OPS and isinstance(args[0], MockTensor):
        args = (args[0], *args[2:])  # indices may be CPU tensors
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.dim() > 0 or tensor.is_cuda}
    if len(devices) > 1 and function.overloadpacket is not aten.copy_:
        raise RuntimeError(f"{function} got tensors on {sorted(map(str, devices))}")


def _dispatch(function, args, kwargs):
    kwargs.pop("pin_memory", None)
    if function.overloadpacket is aten._pin_memory:
        return args[0].clone()
    if function.overloadpacket is aten.is_pinned:
        return False
    has_gpu_input = any(isinstance(leaf, MockTensor) for leaf in tree_leaves((args, kwargs)))
    has_gpu_output = kwargs["device"].type == "cuda" if kwargs.get("device") else has_gpu_input
    if not has_gpu_input and not has_gpu_output:
        return function(*args, **kwargs)
    _check_devices(function, args, kwargs)
    host_args, host_kwargs = tree_map_only(MockTensor, lambda tensor: tensor.host, (args, kwargs))
    if has_gpu_output and "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    result = _EMULATED_OPS.get(function.overloadpacket, function)(*host_args, **host_kwargs)
    if function.overloadpacket is aten.copy_:
        return args[0]
    if not has_gpu_output:
        return result
    result = tree_map_only(torch.Tensor, MockTensor, result)
    if has_gpu_input and function.namespace == "aten" and result is not None:
        return return_and_correct_aliasing(function, args, kwargs, result)
    return result


def _split_segments(tensor, offsets):
    """Split the token axis of `tensor` into one tensor per image."""
    return tensor.tensor_split(offsets[1:-1].tolist(), 1)


def _attention_forward(query, key, value, bias, query_offsets, key_offsets, *args, scale=None, **_):
    """Emulate `_efficient_attention_forward` on [1, tokens, heads, channels] inputs."""
    segments = zip(
        _split_segments(query, query_offsets),
        _split_segments(key, key_offsets),
        _split_segments(value, key_offsets),
        strict=True,
    )
    outputs = []
    for q, k, v in segments:
        weights = (torch.einsum("nqhc,nkhc->nhqk", q, k) * scale).softmax(3)
        outputs.append(torch.einsum("nhqk,nkhc->nqhc", weights, v))
    unused = query.new_zeros(1)
    return torch.cat(outputs, 1), unused, unused.long(), unused.long(), *args[:2]


def _attention_backward(
    grad_output, query, key, value, bias, output, query_offsets, key_offsets, *args, scale=None, **_
):
    """Emulate `_efficient_attention_backward`."""
    segments = zip(
        _split_segments(grad_output, query_offsets),
        _split_segments(query, query_offsets),
        _split_segments(key, key_offsets),
        _split_segments(value, key_offsets),
        strict=True,
    )
    grad_query, grad_key, grad_value = [], [], []
    for grad, q, k, v in segments:
        weights = (torch.einsum("nqhc,nkhc->nhqk", q, k) * scale).softmax(3)
        grad_weights = torch.einsum("nqhc,nkhc->nhqk", grad, v)
        grad_scores = weights * (grad_weights - (weights * grad_weights).sum(3, True)) * scale
        grad_query.append(torch.einsum("nhqk,nkhc->nqhc", grad_scores, k))
        grad_key.append(torch.einsum("nhqk,nqhc->nkhc", grad_scores, q))
        grad_value.append(torch.einsum("nhqk,nqhc->nkhc", weights, grad))
    return torch.cat(grad_query, 1), torch.cat(grad_key, 1), torch.cat(grad_value, 1), None


# These operators have no CPU kernel in ATen.
_EMULATED_OPS = {
    aten._efficient_attention_forward: _attention_forward,
    aten._efficient_attention_backward: _attention_backward,
}


def install_mock_gpu():
    torch._C._ensureCUDADeviceGuardSet()
    ctypes.CDLL(None).enable_mock_gpu()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)  # dispatch modes are thread-local
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.enabled = False
    stub_results = {
        "_lazy_init": None,
        "set_device": None,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": None,
        "current_device": 0,
        "device_count": 1,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_device_name": "a mock GPU",
    }
    for name, result in stub_results.items():
        setattr(torch.cuda, name, lambda *_, result=result, **__: result)
    MockGpu().__enter__()


def pytest_sessionstart():
    install_mock_gpu()
