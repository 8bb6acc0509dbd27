"""Routes `__torch_function__` calls on an `ImageBatch` to the handlers in `_batches.functions`."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nopad._batches.memory_format import MemoryFormatMixin, infer_channels_last

# The workaround that ends each error message about an unsupported function.
MAP_HINT = "batch.map(fn) applies any function of dense tensors image by image"

TorchFunction = Callable[..., Any]
Args = tuple[object, ...]
Kwargs = Mapping[str, object]


class CallRecorder(Protocol):
    """The methods of `_tracing.tracer.Tracer` that a batch calls. Importing it would be a cycle."""

    def record_call(
        self, function: TorchFunction, args: Args, kwargs: Kwargs, run: TorchFunction
    ) -> object: ...

    def record_size_comparison(self) -> None: ...


# A TorchFunctionMode does not intercept a batch's methods, so the batch calls the tracer itself.
active_tracer: ContextVar[CallRecorder | None] = ContextVar("active_tracer", default=None)

HANDLERS: dict[TorchFunction, TorchFunction] = {}
_NHWC_FUNCTIONS: set[TorchFunction] = set()


def get_active_tracer() -> CallRecorder | None:
    # torch.compile cannot trace a ContextVar.
    return None if torch.compiler.is_compiling() else active_tracer.get()


def implements(
    *functions: TorchFunction, accepts_permuted: bool = False
) -> Callable[[TorchFunction], TorchFunction]:
    """Register a handler for `functions`. `accepts_permuted` allows NHWC-permuted batches too."""

    def register(handler: TorchFunction) -> TorchFunction:
        HANDLERS.update(dict.fromkeys(functions, handler))
        if accepts_permuted:
            _NHWC_FUNCTIONS.update(functions)
        return handler

    return register


def dispatch(function: TorchFunction, /, *args: object, **kwargs: object) -> Any:
    if tracer := get_active_tracer():
        return tracer.record_call(function, args, kwargs, partial(_call_handler, function))
    return _call_handler(function, *args, **kwargs)


def _call_handler(function: TorchFunction, /, *args: object, **kwargs: object) -> object:
    name, arguments = getattr(function, "__name__", function), (*args, *kwargs.values())
    if function not in HANDLERS:
        raise NotImplementedError(f"ImageBatch does not support {name}: {MAP_HINT}")
    batches = [argument for argument in arguments if isinstance(argument, MemoryFormatMixin)]
    if any(batch.channel_axis == 3 for batch in batches) and function not in _NHWC_FUNCTIONS:
        raise NotImplementedError(f"ImageBatch does not support {name} after permute: {MAP_HINT}")
    _check_outside_autograd_function(arguments)
    result = HANDLERS[function](*args, **kwargs)
    if "memory_format" not in kwargs and function is not Tensor.contiguous:
        for output in result if isinstance(result, tuple) else [result]:
            if isinstance(output, MemoryFormatMixin):
                output.emulates_channels_last = infer_channels_last(str(name), arguments)
    return result


def is_func_transform_active() -> bool:
    """Return whether `torch.func` or forward-mode AD is active. nopad's kernels support neither."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _check_outside_autograd_function(arguments: Sequence[object]) -> None:
    # Outside inference mode, only autograd.Function.forward disables backward and forward AD.
    if torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled():
        return
    if torch.is_inference_mode_enabled():
        return
    if any(getattr(argument, "requires_grad", False) for argument in arguments):
        raise RuntimeError(
            "an autograd.Function does not track an ImageBatch, and would drop its gradient: "
            "pass batch.values, or for checkpointing pass use_reentrant=False"
        )
