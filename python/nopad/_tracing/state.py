"""The module state that a trace depends on, and that tracing must leave unchanged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

HOOK_DICTS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

_LEAF_TYPES = (bool, int, float, str, type(None), nn.Module, ModuleType, type)
_TENSOR_DICTS = ("_parameters", "_buffers")
_IGNORED_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training", "_modules", *_TENSOR_DICTS}
_MAX_SNAPSHOT_DEPTH = 4
_KNOWN_LIBRARIES = ("torch.", "torchvision.", "transformers.", "nopad.")

Container = list[object] | dict[Any, object]


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, "_global" + name) for name in HOOK_DICTS)


def is_feature_hook(hook: object) -> bool:
    """Return whether `hook` is timm's or transformers' hook for collecting feature maps."""
    function = getattr(hook, "func", hook)
    return str(getattr(function, "__module__", "")).startswith(("timm.", "transformers."))


def get_user_hooks(module: nn.Module) -> list[Callable[..., object]]:
    hooks = (hook for name in HOOK_DICTS for hook in vars(module)[name].values())
    return [hook for hook in hooks if not is_feature_hook(hook)]


def has_hooks(root: nn.Module) -> bool:
    return has_global_hooks() or any(map(get_user_hooks, root.modules()))


def is_from_torch(definition: object) -> bool:
    package = (getattr(definition, "__module__", None) or "").partition(".")[0]
    return package in ("torch", "torchvision")


def compute_fingerprint(
    root: nn.Module, visited: list[Container] | None = None, *, include_training_flag: bool = True
) -> list[object]:
    """Return a value that stays equal while `root` computes the same function of its weights.

    The value covers module attributes, and the globals and closure variables of each `forward`.
    Every list and dict among them is appended to `visited`.
    """
    visited = [] if visited is None else visited
    fingerprint: list[object] = []
    for module in root.modules():
        forward = type(module).forward
        fingerprint += [module, forward if is_from_torch(forward) else _snapshot(forward, visited)]
        visited.append(vars(module))
        # A graph reads the module's current tensors in every call, so only their shapes matter.
        for name, value in vars(module).items():
            if name in _TENSOR_DICTS:
                visited.append(value)
                fingerprint += [(key, getattr(item, "shape", None)) for key, item in value.items()]
            elif name not in _IGNORED_ATTRIBUTES and (include_training_flag or name != "training"):
                snapshot = value.shape if isinstance(value, Tensor) else _snapshot(value, visited)
                fingerprint.append((name, snapshot))
    return fingerprint


def _snapshot(value: object, visited: list[Container], depth: int = _MAX_SNAPSHOT_DEPTH) -> object:
    """Return a comparable copy of `value`, down to `depth` levels of nesting."""
    if isinstance(value, _LEAF_TYPES):
        return value
    if depth == 0 or isinstance(value, Tensor):
        # An equal tuple can be rebuilt in each call, so its id is not stable.
        return len(value) if isinstance(value, tuple) else id(value)
    if isinstance(value, dict | list):
        visited.append(value)
    if isinstance(value, dict):
        return [(key, _snapshot(item, visited, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_snapshot(item, visited, depth - 1) for item in value]
    if isinstance(value, partial):
        return _snapshot((value.func, value.args, value.keywords), visited, depth)
    if isinstance(value, MethodType):
        return _snapshot((value.__func__, value.__self__), visited, depth)
    if isinstance(value, FunctionType):
        if is_from_torch(value):
            return value
        return value, _snapshot(_get_referenced_values(value), visited, depth - 1)
    return id(value), _snapshot(getattr(value, "__dict__", None), visited, min(depth - 1, 1))


def _get_referenced_values(function: FunctionType) -> tuple[object, ...]:
    """Return the values of the globals and closure variables that `function` refers to."""
    namespace = function.__globals__
    values = [namespace[name] for name in _collect_names(function.__code__) if name in namespace]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            values.append(cell.cell_contents)
    return tuple(values)


@cache
def _collect_names(code: CodeType) -> tuple[str, ...]:
    nested = (_collect_names(item) for item in code.co_consts if isinstance(item, CodeType))
    return (*code.co_names, *(name for names in nested for name in names))


@contextmanager
def preserve_state(root: nn.Module) -> Iterator[Callable[[], bool]]:
    """Restore the training flags, attributes, lists and dicts of `root` and its hooks on exit.

    A module that overrides `train` may change its weights there, as LoRA does by merging, so its
    weights are restored too. Yield a function that returns whether those weights have changed.
    """
    saved_weights = {
        weight: (weight.detach().clone(), weight.requires_grad)
        for module in root.modules()
        if not type(module).train.__module__.startswith(_KNOWN_LIBRARIES)
        for weight in module.parameters()
        if not weight.is_meta
    }

    def is_changed(weight: nn.Parameter) -> bool:
        return not torch.allclose(weight, saved_weights[weight][0], rtol=0, atol=0, equal_nan=True)

    containers: list[Container] = []
    compute_fingerprint(root, containers)
    for module in root.modules():
        # Collect the hooks' containers. The outer list and each hook dict add 2 to the depth.
        _snapshot([vars(module)[name] for name in HOOK_DICTS], containers, _MAX_SNAPSHOT_DEPTH + 2)
    saved_containers = {id(container): (container, container.copy()) for container in containers}
    try:
        yield lambda: any(map(is_changed, saved_weights))
    finally:
        for weight, (saved, requires_grad) in saved_weights.items():
            if is_changed(weight):
                weight.data.copy_(saved)
            weight.requires_grad = requires_grad
        for container, saved_copy in saved_containers.values():
            _restore_container(container, saved_copy)


def _restore_container(container: Container, saved_copy: Any) -> None:
    if isinstance(container, list):
        container[:] = saved_copy
    elif [*map(id, container.values())] != [*map(id, saved_copy.values())]:
        for key in container.keys() - saved_copy.keys():
            del container[key]
        container.update(saved_copy)
