"""Tests the selection of nvcc and its host compiler in cmake/Nvcc.cmake."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

MODULE = Path(__file__).parents[2] / "cmake/Nvcc.cmake"
# $2 is the argument of -ccbin.
MOCK_NVCC = """#!/bin/sh
case "$1 $2" in
  "--version ") echo 'Cuda compilation tools, release {release}, V1' ;;
  *{supported_host}) ;;
  *) echo 'error: unsupported GNU version' >&2; exit 1 ;;
esac
"""


def write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)


def find_compilers(directory, release, mode="AUTO", torch_root=None, host="g++-14", **environment):
    """Run CMake with mocks of a CUDA 13 torch, GCC 14 to 16, and nvcc (absent if no `release`).

    The mock nvcc accepts only the compiler `host`. `mode` is the value of NOPAD_CUDA.
    """
    (directory / "lib").mkdir()
    (directory / "lib/libc10_cuda.so").write_bytes(b"\x7fELF\0libc10.so\0libcudart-0a1b.so.13\0")
    for version in (14, 15, 16):
        write_script(directory / f"g++-{version}", "#!/bin/sh")
    if release:
        write_script(directory / "nvcc", MOCK_NVCC.format(release=release, supported_host=host))
    (directory / "find.cmake").write_text(
        f'include("{MODULE}")\nset(CMAKE_CXX_COMPILER g++-16)\n'
        f'nopad_find_cuda_compilers("{torch_root or directory}" nvcc host)\n'
        'message("compilers: <${nvcc}> <${host}>")'
    )
    result = subprocess.run(
        [shutil.which("cmake"), f"-DNOPAD_CUDA={mode}", "-P", "find.cmake"],
        cwd=directory,
        env={"PATH": str(directory), **environment},
        capture_output=True,
        text=True,
        check=False,
    )
    return result.returncode, " ".join(result.stderr.split())


FAILURES = [
    ({"release": "11.8"}, "needs CUDA 12 or newer"),
    ({"release": "12.4"}, "torch was built for CUDA 13"),
    ({"release": "13.0", "host": "g++-9"}, "set CUDAHOSTCXX to it"),
    ({"release": "13.0", "CUDAHOSTCXX": "g++-15"}, "g++-15 (error: unsupported GNU version)"),
    ({"release": "13.0", "CUDACXX": "absent-nvcc"}, "absent-nvcc was not found"),
]


@pytest.mark.parametrize(("options", "reason"), FAILURES)
def test_auto_mode_without_usable_compilers_disables_cuda(tmp_path, options, reason):
    status, output = find_compilers(tmp_path, **options)
    assert status == 0
    assert reason in output
    assert "built without CUDA" in output
    assert "compilers: <> <>" in output


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        *FAILURES,
        ({"release": None}, "nvcc was not found"),
        ({"release": "13.0", "torch_root": "cpu-torch"}, "was built without CUDA"),
    ],
)
def test_cuda_on_without_usable_compilers_fails_and_reports_reason(tmp_path, options, reason):
    status, output = find_compilers(tmp_path, mode="ON", **options)
    assert status == 1
    assert reason in output


@pytest.mark.parametrize("host", ["g++-14", "g++-15", "g++-16"])
def test_search_selects_host_compiler_that_nvcc_accepts(tmp_path, host):
    expected = f"compilers: <{tmp_path}/nvcc> <{tmp_path}/{host}>"
    assert find_compilers(tmp_path, "13.1", host=host) == (0, expected)


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no CUDA")
def test_search_reads_cuda_version_of_installed_torch(tmp_path):
    _, output = find_compilers(tmp_path, "99.0", torch_root=torch.__path__[0])
    assert f"built for CUDA {torch.version.cuda.partition('.')[0]}." in output


def test_auto_mode_without_nvcc_does_not_warn(tmp_path):
    assert find_compilers(tmp_path, None) == (0, "compilers: <> <>")
