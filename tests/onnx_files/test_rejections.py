"""The importer's errors for unsupported and corrupt ONNX files."""

import os
import random
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import nopad
from commands import SAMPLES, run_app, run_nopad
from tiny_yolo import IMAGE_SIZE, export_onnx, export_tiny_yolo

pytestmark = pytest.mark.cpu_only

UINT8 = onnx.TensorProto.UINT8


@pytest.fixture(scope="module")
def yolo_path(tmp_path_factory):
    return export_tiny_yolo(tmp_path_factory.mktemp("yolo") / "best.onnx")


def save_edited_model(yolo_path, directory, edit):
    edit(model := onnx.load(yolo_path))
    (directory / "edited.onnx").write_bytes(model.SerializeToString())
    return directory / "edited.onnx"


def find_node(model, op):
    return next(node for node in model.graph.node if node.op_type == op)


def add_huge_constant(model):
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1 << 20] * 2), "shape"))
    model.graph.node.insert(
        0, helper.make_node("ConstantOfShape", ["shape"], ["huge"], "oversized")
    )
    find_node(model, "Conv").input[1] = "huge"


def add_cycle(model):
    find_node(model, "Conv").input[0] = model.graph.output[0].name


EDITS_BY_ERROR_PATTERN = {
    r"node '/stem/stem.1/Sigmoid' \(Sinh\): the operator is not supported": lambda model: setattr(
        find_node(model, "Sigmoid"), "op_type", "Sinh"
    ),
    r"\(my.Sigmoid\): the operator is not supported": lambda model: setattr(
        find_node(model, "Sigmoid"), "domain", "my"
    ),
    "is quantized": lambda model: setattr(find_node(model, "Conv"), "op_type", "QLinearConv"),
    "unsupported opset 9": lambda model: setattr(model.opset_import[0], "version", 9),
    "the model is a classifier": lambda model: helper.set_model_props(
        model, {"task": "classify", "names": "[]"}
    ),
    "the task must be .* got 'depth'": lambda model: helper.set_model_props(
        model, {"task": "depth", "names": "[]"}
    ),
    "metadata 'names' is not a Python literal": lambda model: helper.set_model_props(
        model, {"names": "f()"}
    ),
    "2 classes and no background, but 3 names are in the metadata": lambda model: (
        helper.set_model_props(model, {"names": "['a', 'b', 'c']"})
    ),
    "over the limit of 20000": lambda model: model.graph.node.extend([onnx.NodeProto()] * 20_000),
    r"'oversized' \(ConstantOfShape\): the output.* over the limit": add_huge_constant,
    "has a cycle": add_cycle,
    "must have one input": lambda model: model.graph.input.append(model.graph.output[0]),
    "got uint8": lambda model: setattr(model.graph.input[0].type.tensor_type, "elem_type", UINT8),
}


@pytest.mark.parametrize("message", EDITS_BY_ERROR_PATTERN)
def test_import_error_names_file_and_cause(yolo_path, tmp_path, message):
    with pytest.raises(ValueError, match=rf"edited\.onnx: .*{message}"):
        nopad.Detector(save_edited_model(yolo_path, tmp_path, EDITS_BY_ERROR_PATTERN[message]))


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: torch.cat([x[:, :4] / IMAGE_SIZE, x[:, 4:]], 1),
        lambda x: torch.cat([x[:, :2] + 0.5, x[:, 2:]], 1),
        lambda x: torch.cat([x[:, :4], x[:, 5:], x[:, 4:5]], 1),
        lambda x: torch.cat([x[:, :5], 0 * x[:, 5:]], 1),
        lambda x: x[..., :100],
    ],
    ids=["normalized", "shifted", "swapped classes", "zeroed class", "fewer cells"],
)
def test_detector_rejects_edited_decode_subgraph(tmp_path, edit):
    yolo_path = export_tiny_yolo(tmp_path / "best.onnx", edit=edit)
    with pytest.raises(ValueError, match=r"the head that ends in node '/\w+' .* unknown or edited"):
        nopad.Detector(yolo_path)
    assert (
        "unknown or edited"
        in run_nopad("convert", yolo_path, "--output", tmp_path / "model").stderr
    )


def test_detector_rejects_classifier(tmp_path):
    layers = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 9)
    )
    with pytest.raises(ValueError, match="the model is a classifier"):
        nopad.Detector(export_onnx(layers, tmp_path / "a.onnx", torch.rand(1, 3, 32, 32)))


def test_wrong_file_type_error_names_correct_loader(yolo_path, tmp_path):
    assert "convert it with nopad convert" in run_app("--model", yolo_path, SAMPLES).stderr
    with pytest.raises(ValueError, match="contains a detector: open it with Detector"):
        nopad.Network(nopad._C.default_model_path())
    assert (
        "drop --arch"
        in run_nopad(
            "convert", yolo_path, "--arch", "ssd300_vgg16", "--output", tmp_path / "a"
        ).stderr
    )


def test_missing_onnx_package_error_has_install_hint(yolo_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"pip install 'nopad\[onnx\]'"):
        nopad.Detector(yolo_path)


def test_external_data_must_be_in_model_directory(yolo_path, tmp_path):
    (directory := tmp_path / "model").mkdir()
    path, image = directory / "best.onnx", torch.rand(3, 64, 96)
    onnx.save(
        onnx.load(yolo_path), path, save_as_external_data=True, location="data", size_threshold=99
    )
    torch.testing.assert_close(nopad.Detector(path)(image), nopad.Detector(yolo_path)(image))
    (directory / "data").rename(tmp_path / "data")
    (directory / "link").symlink_to(tmp_path / "data")
    model = onnx.load(path, load_external_data=False)
    for location in ("data", "../data", str(tmp_path / "data"), "link"):
        for entry in (
            entry for weight in model.graph.initializer for entry in weight.external_data
        ):
            entry.value = location if entry.key == "location" else entry.value
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="is missing" if location == "data" else "is outside"):
            nopad.Detector(path)


def test_detector_rejects_missing_truncated_or_special_file(yolo_path, tmp_path):
    path, contents = tmp_path / "a.onnx", yolo_path.read_bytes()
    with pytest.raises(ValueError, match="no such file"):
        nopad.Detector(path)
    for length in (0, 2, len(contents) // 2, len(contents) - 1):
        path.write_bytes(contents[:length])
        with pytest.raises(ValueError, match="truncated"):
            nopad.Detector(path)
    os.truncate(path, 3 << 30)
    with pytest.raises(ValueError, match="over the limit of 2 GiB"):
        nopad.Detector(path)
    os.mkfifo(tmp_path / "pipe.onnx")
    with pytest.raises(ValueError, match="not a regular file"):
        nopad.Detector(tmp_path / "pipe.onnx")


def corrupt_node(model, rng):
    node = rng.choice(model.graph.node)
    value = rng.choice([-1, 0, 1, 2, 3, 1 << 20, 1 << 40, -(1 << 63)])
    if node.op_type == "Constant" and node.attribute[0].t.data_type == onnx.TensorProto.INT64:
        values = onnx.numpy_helper.to_array(node.attribute[0].t).copy()
        values.flat[rng.randrange(values.size)] = value
        node.attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(values))
    elif node.attribute and rng.random() < 0.6:
        attribute = rng.choice(node.attribute)
        attribute.i, attribute.ints[:1] = value, [value] if attribute.ints else []
    elif node.input and rng.random() < 0.7:
        node.input[rng.randrange(len(node.input))] = rng.choice(model.graph.node).output[0]
    else:
        node.op_type = rng.choice(model.graph.node).op_type


@pytest.mark.parametrize("trial_count", [150, pytest.param(3000, marks=pytest.mark.sweep)])
def test_random_corruption_raises_value_error_or_loads(yolo_path, tmp_path, trial_count):
    errors = []
    for seed in range(trial_count):
        rng, path = random.Random(seed), tmp_path / "edited.onnx"
        if seed % 2:
            save_edited_model(yolo_path, tmp_path, lambda model, rng=rng: corrupt_node(model, rng))
        else:
            contents = bytearray(yolo_path.read_bytes())
            for _ in range(rng.randint(1, 4)):
                contents[rng.randrange(len(contents))] = rng.randrange(256)
            path.write_bytes(contents)
        try:
            nopad.Detector(path)(torch.rand(3, 50, 96))
        except ValueError as error:
            errors.append(str(error))
    assert len(errors) > trial_count / 4
    assert [
        error for error in errors if not error.startswith(str(path)) and "not finite" not in error
    ] == []
