"""An arena (memory pool) for CPU training. It avoids page faults on new activations."""

from weakref import WeakKeyDictionary

from torch import nn

from nopad import _C

_MAX_BYTES = 8 << 30

# All models in training share one arena, which is freed when any of them stops training. The next
# training step creates a new one.
_ARENA_BY_MODEL: WeakKeyDictionary[nn.Module, _C.Arena] = WeakKeyDictionary()


def acquire_arena(model: nn.Module) -> None:
    _ARENA_BY_MODEL[model] = next(iter(_ARENA_BY_MODEL.values()), None) or _C.Arena(_MAX_BYTES)
    _ARENA_BY_MODEL[model].bind_to_current_thread()


def release_arena(model: nn.Module) -> None:
    if model in _ARENA_BY_MODEL:
        _ARENA_BY_MODEL.clear()
