"""Ties a build to the torch that it will run with, since torch's C++ interface is not stable.

Run as a script, it prints that torch's directory for CMake. As a dynamic-metadata provider, it
adds torch to an isolated build if the target has none, and pins the version used in the wheel.
"""

import runpy
import subprocess
import sys
from pathlib import Path

_TORCH_REQUIREMENT = "torch>=2.11"
_PRINT_TORCH_PATH = "import importlib.util as u; print(u.find_spec('torch').origin)"


def find_torch(*, only_in_target: bool = False) -> Path | None:
    # pip hides the target's packages from an isolated build through PYTHONPATH, which -E ignores.
    option_sets = [["-E"]] if only_in_target else [[], ["-E"]]
    for options in option_sets:
        command = [sys.executable, "-P", *options, "-c", _PRINT_TORCH_PATH]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode == 0:
            return Path(result.stdout.strip()).parent
    return None


def get_requires_for_dynamic_metadata(_settings: object) -> list[str]:
    # Requiring torchvision too restricts the resolver to a torch version that torchvision supports.
    return [] if find_torch() else [_TORCH_REQUIREMENT, "torchvision"]


def dynamic_metadata(_settings: object, _project: object) -> dict[str, list[str]]:
    if not (torch_directory := find_torch()):
        return {"dependencies": [_TORCH_REQUIREMENT]}
    release = runpy.run_path(str(torch_directory / "version.py"))["__version__"].partition("+")[0]
    return {"dependencies": [_TORCH_REQUIREMENT, f"torch=={release}"]}


def dynamic_wheel(_settings: object) -> dict[str, bool]:
    return {"dependencies": True}


if __name__ == "__main__":
    print(find_torch(only_in_target="--target" in sys.argv) or "")
