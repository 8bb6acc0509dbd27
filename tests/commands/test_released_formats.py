"""Files that earlier releases wrote still open, and give the same results.

A fixture's name starts with its file format version. In those names, "dense" is a one-stage
detector, "query" a DETR-style detector, and "stride_14" an R-CNN with feature strides 14 and 28.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torchvision.ops.poolers import LevelMapper

import nopad
from commands import data_flags, run_nopad, write_squares
from models import (
    assert_same_detections,
    detect_unbatched,
    make_random_images,
    make_reference_model,
)
from query_models import (
    detect_with_transformers,
    make_processor,
    make_smooth_images,
    make_transformers_model,
)
from tiny_model import make_tiny_model
from traced_models import make_stride_14_model, make_traced_model

V1_MODEL = Path(__file__).parents[1] / "fixtures/version_1.safetensors"
V1_CHECKPOINT = V1_MODEL.with_name("version_1_checkpoint.pt")


def test_format_1_model_matches_reference():
    reference, images = make_tiny_model(), make_random_images([(40, 90), (70, 50)])
    reference.load_state_dict(load_file(V1_MODEL))
    model, expected = nopad.load(V1_MODEL).eval(), detect_unbatched(reference, images)
    assert_same_detections(nopad.Detector(V1_MODEL)(images), expected)
    assert_same_detections(model(images), expected)
    assert model.class_names == ["background", "square", "café"]
    assert (model.category_ids, model.skeleton) == ([0, 7, "x"], [[0, 1]])
    assert [
        name for name, parameter in model.named_parameters() if not parameter.requires_grad
    ] == ["backbone.body.stem.0.weight"]


@pytest.mark.parametrize(("version", "family"), [(2, "rcnn"), (2, "dense"), (3, "dense")])
def test_traced_backbone_fixture_matches_reference(version, family):
    model_path = V1_MODEL.with_name(f"version_{version}_{family}.safetensors")
    images = make_random_images([(40, 90), (70, 50)])
    reference = make_traced_model(family)
    reference.load_state_dict(load_file(model_path))
    model, expected = nopad.load(model_path), detect_unbatched(reference, images)
    assert_same_detections(nopad.Detector(model_path)(images), expected)
    assert_same_detections(model.eval()(images), expected)
    assert model.class_names == ["background", "square", "café"]
    features = []
    for backbone in (model.backbone, reference.backbone):
        torch.manual_seed(3)
        features.append(backbone.train()(torch.rand(30, 3, 8, 8)))
    torch.testing.assert_close(*features)


def test_format_2_transformers_model_matches_reference():
    model_path = V1_MODEL.with_name("version_2_query.safetensors")
    images = make_smooth_images([(40, 90), (70, 50)])
    reference = make_transformers_model("rf_detr", d_model=8, decoder_layers=1)
    reference.load_state_dict(
        {key: tensor for key, tensor in load_file(model_path).items() if key[0] != "_"}
    )
    expected = detect_with_transformers(reference, make_processor("rf_detr"), images)
    assert_same_detections(nopad.Detector(model_path)(images), expected)
    assert_same_detections(nopad.load(model_path).eval()(images), expected)


@pytest.mark.parametrize(
    "architecture", ["detr", "deformable", "rt_detr", "rt_detr_v2", "d_fine", "rf_detr"]
)
def test_format_3_transformers_model_matches_reference(architecture):
    """Fails if the installed transformers and the stored graph give different results."""
    model_path, images = (
        V1_MODEL.with_name(f"version_3_{architecture}.safetensors"),
        make_smooth_images([(60, 90)]),
    )
    expected, model = nopad.Detector(model_path)(images), nopad.load(model_path).eval()
    assert_same_detections(model(images), expected)
    assert_same_detections(
        expected, detect_with_transformers(model.source, make_processor(architecture), images)
    )


def test_format_2_stride_14_model_keeps_power_of_two_roi_scales(tmp_path):
    model_path, images = (
        V1_MODEL.with_name("version_2_stride_14.safetensors"),
        make_random_images([(90, 150)]),
    )
    reference = make_reference_model(make_stride_14_model(), 1, strides=(14, 28, 56))
    reference.load_state_dict(load_file(model_path))
    pooler = reference.roi_heads.box_roi_pool
    pooler.scales, pooler.map_levels = [1 / 16, 1 / 32], LevelMapper(4, 5, 28)
    with pytest.warns(UserWarning, match="will not be trainable"):
        nopad.save(model := nopad.load(model_path), resaved_path := tmp_path / "resaved")
    for detect in (nopad.Detector(model_path), model.eval(), nopad.Detector(resaved_path)):
        assert_same_detections(detect(images), detect_unbatched(reference, images))


def test_format_3_model_keeps_stride_tile_size_and_max_pixel_value():
    model_path, images = (
        V1_MODEL.with_name("version_3_rcnn.safetensors"),
        make_random_images([(90, 120)]),
    )
    reference, model = make_stride_14_model(), nopad.load(model_path)
    reference.load_state_dict(load_file(model_path))
    pooler = reference.roi_heads.box_roi_pool
    pooler.scales, pooler.map_levels = [1 / 14, 1 / 28], LevelMapper(4, 5, 28)
    assert (model.tile, model.white, model.train().training) == (128, 4096, True)
    for detect in (nopad.Detector(model_path, compact_masks=False), model.eval()):
        assert_same_detections(detect(images), detect_unbatched(reference, images))


def test_resumed_format_1_run_keeps_original_defaults(tmp_path):
    annotations_path = data_flags(tmp_path, write_squares(tmp_path))[-1]
    shutil.copy(V1_MODEL.with_name("version_1_checkpoint_stride_14.pt"), tmp_path / "checkpoint.pt")
    settings = {"images": tmp_path, "annotations": annotations_path, "min_size": 84, "tile": 100}
    model_path = nopad.train(
        make_stride_14_model(), **settings, output=tmp_path, resume=True, epochs=2
    )
    model = nopad.load(model_path)
    assert (model.size_divisible, model.transform.max_size, model.tile) == (1, 256, 100)
    assert model.roi_heads.box_roi_pool.strides == [[16, 16], [32, 32]]


def test_format_1_checkpoint_resumes(tmp_path):
    data = data_flags(tmp_path, write_squares(tmp_path))

    def resume(epochs):
        args = ("--weights", V1_MODEL, "--output", tmp_path, "--resume", "--epochs", epochs)
        result = run_nopad("train", *data, *args)
        assert result.returncode == 0, result.stderr

    shutil.copy(V1_CHECKPOINT, tmp_path / "checkpoint.pt")
    resume(1)
    checkpoint_tensors = torch.load(V1_CHECKPOINT)["model"]["tensors"]
    torch.testing.assert_close(
        load_file(tmp_path / "model.safetensors"), checkpoint_tensors, rtol=0, atol=0
    )
    resume(2)
    optimizer = torch.load(tmp_path / "checkpoint.pt")["optimizer"]
    assert {int(state["step"]) for state in optimizer["state"].values()} == {2}
