"""Tests the files that `cmake --install` and `pip install` produce."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import requires
from pathlib import Path

import pytest
import torch

import nopad
from commands import NOPAD_DETECT, SAMPLES
from models import make_small_rcnn
from nopad._images.files import read_image_hwc

ROOT = Path(__file__).parents[2]


def run_checked(*command, **options):
    result = subprocess.run(command, capture_output=True, check=False, **options)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()
    return result.stdout.decode()


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Install nopad and then move the installation, which must be relocatable."""
    directory = tmp_path_factory.mktemp("installed")
    run_checked("cmake", "--install", ROOT / "build", "--prefix", directory / "first")
    return (directory / "first").rename(directory / "moved")


STRICT_C_FLAGS = "-std=c99 -pedantic-errors -Wall -Wextra -Werror -fsanitize=address"
LSAN_ENVIRONMENT = {"LSAN_OPTIONS": f"suppressions={ROOT}/tests/support/lsan_suppressions.txt"}


def test_c_example_matches_python_under_asan(prefix, tmp_path):
    cmake_options = (f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_C_FLAGS={STRICT_C_FLAGS}")
    run_checked("cmake", "-S", ROOT / "examples/c", "-B", tmp_path, "-G", "Ninja", *cmake_options)
    assert "torch/include" not in run_checked("cmake", "--build", tmp_path, "--verbose")
    rgb = read_image_hwc(SAMPLES / "astronaut.png")[:500].numpy()
    output = run_checked(
        tmp_path / "people", "512", "500", input=rgb.tobytes(), env=LSAN_ENVIRONMENT
    )
    (expected,) = nopad.Detector(score_threshold=0.5)(rgb)
    names, *columns = zip(*(line.split() for line in output.splitlines()), strict=True)
    actual = torch.tensor([list(map(float, column)) for column in columns]).T
    assert set(names) == {"person"}
    torch.testing.assert_close(
        actual, torch.column_stack([expected["scores"], expected["boxes"]]), atol=0.01, rtol=0
    )


def test_c_api_rejects_bad_arguments_under_asan(prefix, tmp_path):
    source = make_small_rcnn(stages=(1, 2), heads=("mask", "keypoint"))
    source.roi_heads.mask_predictor[-1].bias.data.fill_(1)
    nopad.save(nopad.from_torchvision(source), model := tmp_path / "model")
    lib_dir = next(prefix.rglob("libnopad.so")).parent
    link_options = (f"-I{prefix}/include", f"-L{lib_dir}", "-lnopad", f"-Wl,-rpath,{lib_dir}")
    c_file = Path(__file__).with_name("c_api_test.c")
    run_checked("cc", *STRICT_C_FLAGS.split(), c_file, *link_options, "-o", tmp_path / "test")
    rgb = torch.randint(256, (60, 90, 3), dtype=torch.uint8).numpy()
    output = run_checked(tmp_path / "test", model, input=rgb.tobytes(), env=LSAN_ENVIRONMENT)
    (full,) = nopad.Detector(model)(rgb)
    (compact,) = nopad.Detector(model, compact_masks=True)(rgb)
    area = full["masks"][0].gt(0.5).sum()
    expected = [
        full["labels"][0],
        *full["keypoints"][0, -1, :2],
        compact["box_masks"][0, 0, -1, -1],
        area,
    ]
    assert area > 0
    assert list(map(float, output.split())) == pytest.approx(list(map(float, expected)), abs=1e-3)


def test_cpp_example_builds_against_installed_tree_and_matches_python(prefix, tmp_path):
    build = tmp_path / "build"
    cmake_options = (f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON")
    run_checked("cmake", "-S", ROOT / "examples/frames", "-B", build, *cmake_options)
    run_checked("cmake", "--build", build)
    assert "libpython" not in run_checked("ldd", build / "frames")

    rgb = read_image_hwc(SAMPLES / "astronaut.png")[:500]
    output = run_checked(build / "frames", "512", "500", input=rgb.flip(2).numpy().tobytes() * 2)
    (expected,) = nopad.Detector(score_threshold=0.5)([rgb.permute(2, 0, 1)])
    rows = [line.split() for line in output.splitlines()]
    detection_count = len(expected["scores"])
    assert detection_count > 0
    expected_labels = [[frame, "person"] for frame in ("0", "1") for _ in range(detection_count)]
    assert [row[:2] for row in rows] == expected_labels
    actual = torch.tensor([[float(value) for value in row[3:]] for row in rows[:detection_count]])
    torch.testing.assert_close(actual, expected["boxes"], atol=0.01, rtol=0)

    # The installed headers must include no header that is not installed.
    source = "".join(f'#include "{header}"\n' for header in prefix.rglob("*.h"))
    include_options = (f"-I{prefix}/include", f"-I{torch.__path__[0]}/include")
    preprocess_command = ("c++", "-std=c++20", "-E", "-o", os.devnull, *include_options)
    run_checked(*preprocess_command, "-xc++", "-", input=source.encode())


def test_import_rejects_other_torch_version():
    code = "import torch; torch.__version__ = '2.0.0'; import nopad"
    with pytest.raises(AssertionError, match=r"ImportError: nopad was built for .* is torch 2\.0"):
        run_checked(sys.executable, "-c", code)


def test_package_requires_the_torch_version_that_it_was_built_with():
    assert f"torch=={torch.__version__.partition('+')[0]}" in requires("nopad")


def test_isolated_build_uses_torch_of_target_environment(tmp_path, monkeypatch):
    # pip isolates a build with a sitecustomize.py like this one.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.path[:] = [x for x in sys.path if 'site-packages' not in x]"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    provider = runpy.run_path(ROOT / "cmake/which_torch.py")
    assert provider["find_torch"]() == Path(torch.__path__[0])
    assert provider["get_requires_for_dynamic_metadata"]({}) == []


@pytest.mark.parametrize("site", ["lib/python{}/dist-packages", "lib64/python{}/site-packages", ""])
def test_nopad_detect_finds_libraries_in_each_pip_scheme(tmp_path, site):
    packages = tmp_path / site.format(sysconfig.get_python_version())
    packages.mkdir(parents=True, exist_ok=True)
    (packages / "nopad").symlink_to(Path(nopad._C.__file__).parent)
    (tmp_path / "bin").mkdir()
    app = shutil.copy(NOPAD_DETECT, tmp_path / "bin")
    assert "person" in run_checked(app, SAMPLES / "astronaut.png")
