"""Tests of `nopad.to_torchvision`, which converts a wrapped model back to torchvision."""

import pickle
from copy import deepcopy

import pytest
import torch
from torchvision.models.detection import FasterRCNN, KeypointRCNN, MaskRCNN

import nopad
from dense_models import make_dense_model
from models import assert_same_detections, detect_unbatched, make_random_images, make_small_rcnn

pytestmark = pytest.mark.cpu_only


def make_torchvision_model(architecture):
    if architecture == "mask_rcnn":
        return make_small_rcnn(stages=(1, 2), heads=["mask"])
    return make_dense_model(architecture)


@pytest.mark.parametrize(
    ("heads", "model_type"), [((), FasterRCNN), (["mask"], MaskRCNN), (["keypoint"], KeypointRCNN)]
)
def test_wrapper_is_instance_of_torchvision_class(heads, model_type, tmp_path):
    model = nopad.from_torchvision(make_small_rcnn(stages=(1,), heads=heads))
    model(make_random_images([(40, 50)]))
    nopad.save(model, tmp_path / "model.safetensors")
    for clone in (
        model,
        nopad.load(tmp_path / "model.safetensors"),
        deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert isinstance(clone, nopad.RCNN)
        for cls in (MaskRCNN, KeypointRCNN):
            assert isinstance(clone, cls) == (model_type is cls)
        assert type(nopad.to_torchvision(clone)) is model_type


@pytest.mark.parametrize("size_divisible", [1, 32])
@pytest.mark.parametrize("architecture", ["mask_rcnn", "retinanet", "fcos"])
def test_to_torchvision_gives_same_detections(architecture, size_divisible):
    model = nopad.from_torchvision(make_torchvision_model(architecture), size_divisible)
    images = make_random_images()
    unwrapped = nopad.to_torchvision(model)
    packages = {type(module).__module__.partition(".")[0] for module in unwrapped.modules()}
    assert packages == {"torch", "torchvision"}
    assert not {*map(id, unwrapped.parameters())} & {*map(id, model.parameters())}
    expected = detect_unbatched(unwrapped, images)
    assert_same_detections(model(images), expected)
    assert_same_detections(nopad.from_torchvision(unwrapped, size_divisible)(images), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("architecture", "size_divisible"), [("mask_rcnn", 1), ("mask_rcnn", 32), ("retinanet", 1)]
)
def test_to_torchvision_model_exports_to_onnx(architecture, size_divisible, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = nopad.from_torchvision(make_torchvision_model(architecture), size_divisible)
    images = make_random_images([(120, 171)])
    expected, onnx_path = detect_unbatched(model, images), str(tmp_path / "model.onnx")
    unwrapped = nopad.to_torchvision(model)
    torch.onnx.export(
        unwrapped, (images,), onnx_path, dynamo=False, opset_version=16, input_names=["image"]
    )
    outputs = onnxruntime.InferenceSession(onnx_path).run(None, {"image": images[0].numpy()})
    keys = detect_unbatched(unwrapped, images)[0]
    assert_same_detections([dict(zip(keys, map(torch.from_numpy, outputs), strict=True))], expected)


def test_to_torchvision_pickle_keeps_module_path_of_grid_anchors():
    unwrapped = nopad.to_torchvision(
        nopad.from_torchvision(make_small_rcnn(stages=(1,)), size_divisible=1)
    )
    pickled, images = pickle.dumps(unwrapped, protocol=2), make_random_images([(40, 50)])
    # In protocol 2, a global is "c", its module, a newline, its name and a newline.
    assert pickled.count(b"cnopad.") == 1
    assert b"cnopad._families.conversion\ngrid_anchors\n" in pickled
    assert_same_detections(
        detect_unbatched(pickle.loads(pickled), images), detect_unbatched(unwrapped, images)
    )
