"""Detects user patches and hooks on the torchvision code that nopad reimplements in C++."""

import dis
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
import torchvision
from torch import nn

from nopad._tracing.state import get_user_hooks

_PACKAGE_PATHS = (torch.__file__, torchvision.__file__, Path(__file__).parent)
_LIBRARY_DIRECTORIES = tuple(f"{Path(file).parent}/" for file in _PACKAGE_PATHS)


def make_module_error(name: str, module: object, reason: str) -> ValueError:
    return ValueError(f"nopad cannot run {name} ({type(module).__name__}): {reason}")


def is_unpatched(owner: object, name: str) -> bool:
    """Return whether `owner.name` is defined in the source of torch, torchvision or nopad."""
    function = inspect.getattr_static(owner, name)  # A patch may precede nopad's import.
    function = getattr(function, "__func__", function)
    if isinstance(function, partial) and function.func.__module__.startswith("nopad."):
        return True  # A tracing adapter, or the `grid_anchors` that `to_torchvision` sets.
    return inspect.isfunction(function) and _is_library_function(function, name)


@cache
def _is_library_function(function: FunctionType, name: str) -> bool:
    code_objects = [function.__code__, getattr(inspect.unwrap(function), "__code__", None)]
    is_in_library = all(
        code and code.co_filename.startswith(_LIBRARY_DIRECTORIES) for code in code_objects
    )
    return is_in_library and function.__name__ == name


@cache
def _list_compute_methods(cls: type) -> list[str]:
    """Return the names of the methods that determine what an instance of `cls` computes."""
    bases = [base for base in cls.__mro__ if base not in (nn.Module, object)]
    members = {name: value for base in bases for name, value in vars(base).items()}
    ignored = ("__init__", "__repr__", "extra_repr", "reset_parameters")
    names = [name for name, value in members.items() if callable(value) and name not in ignored]
    return [name for name in names if not isinstance(members[name], type)]


def find_patched_methods(instance: object, cls: type) -> Iterator[str]:
    """Yield the methods of `cls` that are replaced on `instance`, in a subclass or in `cls`."""
    return (name for name in _list_compute_methods(cls) if not is_unpatched(instance, name))


def call_as_instance_of(
    cls: type[nn.Module], method: str, model: nn.Module, *args: object, **kwargs: object
) -> Any:
    """Call `cls.method` on the state of `model`. Its `super()` needs a real instance of `cls`."""
    proxy = object.__new__(cls)
    proxy.__dict__ = vars(model)
    result = getattr(cls, method)(proxy, *args, **kwargs)
    return model if result is proxy else result


def check_methods(name: str, instance: object, cls: type, *overridable_methods: str) -> None:
    for method in find_patched_methods(instance, cls):
        if method not in overridable_methods:
            raise make_module_error(
                name, instance, f"{method} has been replaced, and would not be called"
            )


def check_stages(model: nn.Module, stage_types: Mapping[str, type]) -> None:
    """Raise if a stage (an object that C++ replaces, such as `transform`) is customized."""
    for name, cls in stage_types.items():
        stage = attrgetter(name)(model)
        if type(stage) is not cls:
            raise make_module_error(
                name, stage, f"the type must be exactly torchvision's {cls.__name__}"
            )
        check_methods(name, stage, cls, "compute_loss")
        if isinstance(stage, nn.Module):
            check_uncalled_hooks(name, stage)


def check_uncalled_hooks(name: str, module: nn.Module) -> None:
    """Raise if a hook on the bypassed `module` may return a value. Warn about other hooks."""
    if hooks := get_user_hooks(module):
        if any(map(_may_return_value, hooks)):
            reason = "a hook may change a value, and would not be called: move the hook to a layer"
            raise make_module_error(name, module, reason)
        warnings.warn(f"the hooks on {name} are never called: nopad bypasses it", stacklevel=3)


def _may_return_value(hook: Callable[..., object]) -> bool:
    function = hook.func if isinstance(hook, partial) else hook
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:  # A builtin, such as print.
        return False
    # Since Python 3.12, one instruction may both load a constant and return it.
    return_loads = (
        instruction if instruction.opname == "RETURN_CONST" else previous
        for previous, instruction in pairwise(dis.get_instructions(code))
        if instruction.opname in ("RETURN_VALUE", "RETURN_CONST")
    )
    return not all(load.opname.endswith("_CONST") and load.argval is None for load in return_loads)


def find_patched_functions(functions: Mapping[ModuleType, str]) -> Iterator[str]:
    """Yield the patched functions. `functions` maps a module to space-separated names."""
    for module, names in functions.items():
        for name in names.split():
            if hasattr(module, name) and not is_unpatched(module, name):
                yield f"{module.__name__}.{name}"


def check_functions(functions: Mapping[ModuleType, str]) -> None:
    if name := next(find_patched_functions(functions), None):
        raise ValueError(f"{name} has been replaced, and nopad would not call the replacement")
