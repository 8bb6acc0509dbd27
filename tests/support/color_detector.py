"""A detector of colored grid cells, whose results tests can predict exactly."""

import itertools
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from commands import run_app, run_nopad
from nopad._cli import detect as detect_command

CELL_SIZE, GRID_SIZE = 8, 20  # pixels per cell, and cells per image, along each axis
CLASS_NAMES = ["red", "green", "blue"]
USER_LABEL = "0 0.5 0.5 0.25 0.25\n"  # the contents of a YOLO label file that a user wrote

run_python = partial(run_nopad, "detect")
for_both_commands = pytest.mark.parametrize("run", [run_app, run_python], ids=["C++", "Python"])


@cache
def build_model_file():
    """Return the bytes of a YOLOX model file that detects each red, green or blue grid cell.

    The score for a channel value v is sigmoid(v / 16 - 10), which is 0.5 at v = 160.
    """
    class_weight = np.zeros((3, 3, CELL_SIZE, CELL_SIZE), np.float32)
    class_weight[[0, 1, 2], [2, 1, 0]] = 1 / 16 / CELL_SIZE**2  # the input is BGR
    layers = {  # name -> (weight, bias) of a convolution
        "box": (np.zeros((4, *class_weight.shape[1:])), [0.5, 0.5, 0, 0]),
        "object": (np.zeros((1, *class_weight.shape[1:])), [20]),
        "class": (class_weight, [-10] * 3),
    }
    nodes = []
    # The 8 output channels are 4 box values, the objectness and 3 class scores.
    initializers = [numpy_helper.from_array(np.int64([1, 8, -1]), "shape")]
    for name, parameters in layers.items():
        inputs = ["images", f"{name}.weight", f"{name}.bias"]
        initializers += map(numpy_helper.from_array, map(np.float32, parameters), inputs[1:])
        nodes.append(helper.make_node("Conv", inputs, [name], strides=[CELL_SIZE] * 2))
    nodes += [
        helper.make_node("Sigmoid", ["object"], ["objectness"]),
        helper.make_node("Sigmoid", ["class"], ["scores"]),
        helper.make_node("Concat", ["box", "objectness", "scores"], ["head_output"], axis=1),
        helper.make_node("Reshape", ["head_output", "shape"], ["cells"]),
        helper.make_node("Transpose", ["cells"], ["output"], perm=[0, 2, 1]),
    ]
    image_size = CELL_SIZE * GRID_SIZE
    graph = helper.make_graph(
        nodes,
        "colors",
        [
            helper.make_tensor_value_info(
                "images", TensorProto.FLOAT, [1, 3, image_size, image_size]
            )
        ],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, None)],
        initializers,
    )
    with TemporaryDirectory() as directory:
        onnx_path = Path(directory, "colors.onnx")
        model_path = Path(directory, "colors.safetensors")
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), onnx_path)
        result = run_nopad(
            "convert", onnx_path, "--output", model_path, "--class-names", *CLASS_NAMES
        )
        assert result.returncode == 0, result.stderr
        return model_path.read_bytes()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a new directory, and save the color detector there as the file `model`.

    The commands search parent directories for a class list such as classes.txt. The directory is
    two levels deep, so that they cannot find the list of another test.
    """
    directory = tmp_path / "a" / "b"
    directory.mkdir(parents=True)
    monkeypatch.chdir(directory)
    Path("model").write_bytes(build_model_file())


def write_file(path, contents):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(contents if isinstance(contents, bytes) else contents.encode())


def write_image(path, class_names, values=255):
    """Color one grid cell per class name in row-major order, with the intensities `values`."""
    cells = np.zeros((GRID_SIZE**2, 3), np.uint8)
    cells[range(len(class_names)), [CLASS_NAMES.index(name) for name in class_names]] = values
    pixels = cells.reshape(GRID_SIZE, GRID_SIZE, 3).repeat(CELL_SIZE, 0).repeat(CELL_SIZE, 1)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def read_class_ids(label_path):
    """Return the class ids of a YOLO label file, sorted by box center y, then x."""
    rows = [line.split() for line in Path(label_path).read_text().splitlines()]
    return [int(row[0]) for row in sorted(rows, key=lambda row: (float(row[2]), float(row[1])))]


def read_tree(directory, pattern="*"):
    """Return {relative path: contents} for the matching files under `directory`."""
    files = (path for path in Path(directory).rglob(pattern) if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def assert_succeeds(run, *arguments):
    result = run("--model", "model", *arguments)
    assert result.returncode == 0, result.stderr
    return result


def assert_rejected(run, message, *arguments):
    """Assert that the command fails with `message`, and changes no file."""
    expected = read_tree(".")
    result = run("--model", "model", *arguments)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr
    assert read_tree(".") == expected


def call_after_each_image(monkeypatch, callback):
    """Call `callback` with the number of finished images whenever `nopad detect` finishes one."""
    image_counter = itertools.count(1)
    monkeypatch.setattr(detect_command, "print_line", lambda _: callback(next(image_counter)))
