"""Registers and installs adapters, which replace a module's method when its input is ragged."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial

from torch import nn

from nopad._batches.tensor_like import FeatureBatch
from nopad._tracing.adapters.versions import check_transformers_version

Adapter = Callable[..., object]

# Keyed by the qualified name of the replaced method, so that no library has to be imported.
_ADAPTERS: dict[str, Adapter] = {}


def register_adapter(*qualified_names: str) -> Callable[[Adapter], Adapter]:
    def register(adapter: Adapter) -> Adapter:
        _ADAPTERS.update(dict.fromkeys(qualified_names, adapter))
        return adapter

    return register


def register_transformers_adapter(suffix: str, **prefixes: str) -> Callable[[Adapter], Adapter]:
    """Register for transformers.models.<package>'s `prefix + suffix`, for each package=prefix."""
    template = "transformers.models.{0}.modeling_{0}.{1}" + suffix
    return register_adapter(*(template.format(*item) for item in prefixes.items()))


@cache
def _get_adapted_method_names() -> set[str]:
    return {name.rpartition(".")[2] for name in _ADAPTERS}


def _find_adapter(module: nn.Module, method_name: str) -> Adapter | None:
    # SyncBatchNorm's adapter also applies to subclasses that override `forward`.
    cls = nn.SyncBatchNorm if isinstance(module, nn.SyncBatchNorm) else type(module)
    method = getattr(cls, method_name, None)
    return method and _ADAPTERS.get(f"{method.__module__}.{getattr(method, '__qualname__', '')}")


def _call_method(module: nn.Module, method_name: str, /, *args: object, **kwargs: object) -> object:
    is_ragged = any(isinstance(arg, FeatureBatch) for arg in (*args, *kwargs.values()))
    adapter = _find_adapter(module, method_name) if is_ragged else None
    return (adapter or getattr(type(module), method_name))(module, *args, **kwargs)


def install_adapters(root: nn.Module) -> None:
    """Install adapters permanently, because checkpointing calls modules again during backward."""
    for module in root.modules():
        for method_name in _get_adapted_method_names():
            if method_name not in vars(module) and _find_adapter(module, method_name):
                if getattr(type(module), method_name).__module__.startswith("transformers."):
                    check_transformers_version(sys.modules["transformers"].__version__)
                vars(module)[method_name] = partial(_call_method, module, method_name)


def remove_adapters(root: nn.Module) -> None:
    for module in root.modules():
        for method_name in _get_adapted_method_names():
            if is_adapted(module, method_name):
                del vars(module)[method_name]


def is_adapted(module: nn.Module, method_name: str = "forward") -> bool:
    return getattr(vars(module).get(method_name), "func", None) is _call_method


def find_replaced_members(module: nn.Module, library: str, functions: str = "") -> Iterator[str]:
    """Yield the names of the methods of `module` that are overridden or patched outside `library`.

    `functions` lists global functions of the class's source file to check too, separated by spaces.
    """
    cls = next((base for base in type(module).__mro__ if base.__module__.startswith(library)), None)
    if cls is None:
        yield "class"
        return
    members = {
        name: inspect.getattr_static(module, name)
        for name, member in vars(cls).items()
        if inspect.isfunction(member) and not name.startswith("__")
    }
    namespace = vars(sys.modules[cls.__module__])
    members |= {name: namespace[name] for name in functions.split() if name in namespace}
    for name, member in members.items():
        if isinstance(member, partial) and member.func.__module__.startswith("nopad."):
            member = getattr(type(module), name)
        # `functools.wraps` copies `__module__`, but not `__globals__`.
        defining_module = getattr(member, "__globals__", {}).get("__name__", "")
        if not defining_module.startswith((library, "torch.")) or member.__name__ != name:
            yield name


def check_not_replaced(module: nn.Module, library: str, functions: str = "") -> None:
    """Raise if the user has overridden or patched code that an adapter would not call."""
    if name := next(find_replaced_members(module, library, functions), None):
        class_name = type(module).__name__
        raise ValueError(f"the {name} of {class_name} has been replaced, and would not be called")
