"""Tests `nopad train` and `nopad evaluate` end to end."""

import json
import shutil

import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nopad
from commands import SAMPLES, data_flags, run_nopad, write_squares
from models import make_small_rcnn, randomize_weights
from nopad import _C, read_image


def run_train(directory, coco_document, *flags, encoding="utf-8"):
    data = data_flags(directory, coco_document, encoding)
    return run_nopad("train", *data, "--weights", "none", "--output", directory / "run", *flags)


def run_evaluate(directory, *flags):
    result = run_nopad("evaluate", "--json", directory / "scores.json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads((directory / "scores.json").read_text())


@pytest.mark.parametrize(
    ("arch_prefix", "metric"),
    [("faster", "AP50"), ("mask", "mask_AP50"), ("keypoint", "keypoint_AP50")],
)
def test_rcnn_learns_squares(tmp_path, arch_prefix, metric):
    coco_document = write_squares(tmp_path, 40)
    flags = ("--arch", f"{arch_prefix}rcnn_resnet18_small", "--min-size", "64", "--lr", "1e-3")
    result = run_train(tmp_path, coco_document, *flags, "--epochs", "4", encoding="utf-8-sig")
    assert result.returncode == 0, result.stderr
    model_path = tmp_path / "run" / "model.safetensors"
    assert nopad.Detector(model_path).category_ids == [0, 7]
    assert (
        run_evaluate(
            tmp_path, "--model", model_path, *data_flags(tmp_path, write_squares(tmp_path))
        )[metric]
        > 0.8
    )


def test_validation_saves_best_model_and_logs_curves(tmp_path):
    flags = ("--val-annotations", tmp_path / "labels.json", "--min-size", "64", "--epochs", "5")
    coco_document = write_squares(tmp_path, 20)
    assert "images/s, AP " in run_train(tmp_path, coco_document, *flags, "--lr", "1e-3").stdout
    curves = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    ap_values = [point.value for point in curves.Scalars("validation/AP")]
    assert (len(ap_values), len(curves.Scalars("train/loss"))) == (5, 25)
    assert max(ap_values) > 0
    for name, expected in (("best", max(ap_values)), ("model", ap_values[-1])):
        model_flags = ("--model", tmp_path / f"run/{name}.safetensors")
        actual = run_evaluate(tmp_path, *model_flags, *data_flags(tmp_path, coco_document))
        assert actual["AP"] == pytest.approx(expected)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_fine_tuning_keeps_weights_of_known_classes(tmp_path, precision):
    source_model = nopad.from_torchvision(make_small_rcnn(stages=(1,), heads=["mask"]))
    nopad.save(source_model, tmp_path / "start.safetensors", ["background", "a", "square", "b"])
    coco_document = write_squares(tmp_path, 1)
    coco_document["categories"].append({"id": 9, "name": "new"})
    flags = ("--weights", tmp_path / "start.safetensors", "--precision", precision)
    result = run_train(tmp_path, coco_document, *flags, "--epochs", "1", "--lr", "1e-9")
    assert result.returncode == 0, result.stderr
    tuned = nopad.load(tmp_path / "run/model.safetensors")
    assert tuned.class_names == ["background", "square", "new"]
    for name, outputs_per_class in (
        ("box_predictor.bbox_pred", 4),
        ("mask_predictor.mask_fcn_logits", 1),
    ):
        tuned_weights, source_weights = (
            model.roi_heads.get_submodule(name).weight.split(outputs_per_class)
            for model in (tuned, source_model)
        )
        torch.testing.assert_close(tuned_weights[:2], (source_weights[0], source_weights[2]))


def test_coco_weights_load_through_torchvision(tmp_path, monkeypatch):
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    url = torchvision.models.get_model_weights(name).DEFAULT.url
    state = randomize_weights(
        torchvision.models.get_model(name, weights_backbone=None)
    ).state_dict()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(state, tmp_path / "hub/checkpoints" / url.rpartition("/")[2])
    flags = ("--arch", name, "--weights", "coco", "--min-size", "64", "--epochs", "1")
    assert run_train(tmp_path, write_squares(tmp_path, 1), *flags).returncode == 0
    tuned, key = nopad.load(tmp_path / "run/model.safetensors"), "backbone.body.0.0.weight"
    assert torch.equal(tuned.state_dict()[key], state[key])
    assert (tuned.size_divisible, tuned.class_names) == (32, ["background", "square"])


def test_evaluate_counts_true_positives_and_false_negatives(tmp_path):
    top_box = nopad.Detector()([read_image(SAMPLES / "astronaut.png")])[0]["boxes"][0]
    true_box = torch.cat([top_box[:2], top_box[2:] - top_box[:2]]).tolist()
    (tmp_path / "a.png").write_bytes((SAMPLES / "astronaut.png").read_bytes())

    def compute_ap50(*boxes):
        coco_document = {
            "images": [{"id": "abc", "file_name": "a.png"}],
            "categories": [{"id": 0, "name": "person"}],
            "annotations": [
                {"id": id, "image_id": "abc", "category_id": 0, "bbox": box}
                for id, box in enumerate(boxes)
            ],
        }
        return run_evaluate(tmp_path, *data_flags(tmp_path, coco_document))["AP50"]

    assert compute_ap50(true_box) == pytest.approx(1)
    # A recall of 0.5 reaches 51 of COCO's 101 recall thresholds.
    assert compute_ap50(true_box, [0, 0, 2, 2]) == pytest.approx(51 / 101)
    assert compute_ap50([0, 0, 2, 2]) == 0


def test_train_reports_label_errors_before_writing(tmp_path):
    coco_document = write_squares(tmp_path)
    coco_document["annotations"][1]["category_id"] = 3
    result = run_train(tmp_path, coco_document)
    assert result.returncode == 1
    assert 'annotation 1 (image "1.png")' in result.stderr
    assert not (tmp_path / "run").exists()


def test_train_skips_and_counts_empty_box(tmp_path):
    coco_document = write_squares(tmp_path, 2)
    coco_document["annotations"][1]["bbox"][2] = 0
    result = run_train(tmp_path, coco_document, "--epochs", "1")
    assert result.returncode == 0
    assert "skipped 1 x a box with no width or height" in result.stderr
    assert "2 images with 1 boxes" in result.stdout


def test_default_model_is_under_12_mb():
    assert _C.default_model_path().stat().st_size <= 12_000_000


def test_default_model_detects_pedestrians(real_data, tmp_path):
    directory = real_data / "pennfudan"
    flags = ("--images", directory / "images", "--annotations", directory / "val.json")
    assert run_evaluate(tmp_path, *flags)["AP50"] >= 0.88


def test_train_lists_classes_and_warns_of_suspect_data(tmp_path):
    coco_document = write_squares(tmp_path)
    coco_document["categories"].append({"id": 8, "name": "Square"})
    coco_document["annotations"][3]["category_id"] = 8
    val_document = write_squares(tmp_path, 5)
    val_document["images"][0]["file_name"] = shutil.copy(
        tmp_path / "0.png", tmp_path / "x.png"
    ).name
    Image.new("RGB", (120, 40)).save(tmp_path / "4.png")
    (tmp_path / "val.json").write_text(json.dumps(val_document))
    flags = ("--val-annotations", tmp_path / "val.json", "--min-size", "10", "--epochs", "1")
    result = run_train(tmp_path, coco_document, *flags)
    class_lines = result.stdout.partition("Training on")[2].splitlines()[1:3]
    assert [line.split() for line in class_lines] == [["3", "square"], ["1", "Square"]]
    assert "['square', 'Square'] differ only in case" in result.stderr
    assert "4 of 5 validation images are also trained on" in result.stderr
    assert "4 of 4 objects are under 16 pixels once resized" in result.stderr


def test_train_prints_no_warning_for_clean_dataset(tmp_path):
    result = run_train(tmp_path, write_squares(tmp_path), "--min-size", "40", "--epochs", "1")
    assert (result.returncode, result.stderr) == (0, "")


def test_train_errors_suggest_flags_for_bad_files_and_crowds(tmp_path):
    coco_document, flags = write_squares(tmp_path), ["--min-size", "40", "--epochs", "1"]
    (tmp_path / "2.png").write_bytes(b"")
    for annotation in coco_document["annotations"]:
        annotation["iscrowd"] = 1
    for flag in ("--skip-bad-files", "--crowds-as-objects"):
        result = run_train(tmp_path, coco_document, *flags)
        assert (result.returncode, flag in result.stderr.splitlines()[-1]) == (1, True)
        flags.append(flag)
    assert "3 images with 3 boxes" in run_train(tmp_path, coco_document, *flags).stdout


def test_merged_datasets_get_unique_category_ids(tmp_path):
    second_document = write_squares(tmp_path, 1)
    second_document["categories"] = [{"id": "7", "name": "block"}, {"id": 1, "name": "spare"}]
    (tmp_path / "second.json").write_text(json.dumps(second_document))
    flags = ("--images", tmp_path, "--annotations", tmp_path / "second.json", "--epochs", "1")
    assert "'block' gets the id 2" in run_train(tmp_path, write_squares(tmp_path, 1), *flags).stderr
    detector = nopad.Detector(tmp_path / "run/model.safetensors")
    assert detector.class_names[1:] == ["square", "block", "spare"]
    assert detector.category_ids[1:] == [7, 2, 1]


@pytest.mark.parametrize(
    ("category_id", "flags", "message"),
    [
        (2**64 - 59, (), "string, got 18446744073709551557"),
        (7, ("--min-size", "100000"), "--min-size: transform.min_sizes must be from 1 to 8192"),
        (7, ("--min-size", "8000", "--max-size", "99999"), "0.png would be resized to 24000 x"),
        (7, ("--detections-per-image", "100001"), "--detections-per-image: box."),
    ],
)
def test_out_of_range_id_or_option_is_rejected_before_training(
    tmp_path, category_id, flags, message
):
    coco_document = write_squares(tmp_path, 1)
    coco_document["categories"][0]["id"] = coco_document["annotations"][0]["category_id"] = (
        category_id
    )
    assert message in run_train(tmp_path, coco_document, *flags).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("weight_scale", [1, 1e-5])
def test_save_half_keeps_float32_where_float16_is_lossy(tmp_path, weight_scale):
    source_model = make_small_rcnn(stages=(1,))
    conv, norm = source_model.backbone.body.conv1, source_model.backbone.body.bn1
    norm.eps = 0
    conv.weight.data *= weight_scale
    norm.running_mean *= weight_scale
    norm.running_var *= weight_scale**2
    nopad.save(nopad.from_torchvision(source_model), tmp_path / "start.safetensors")
    flags = ("--weights", tmp_path / "start.safetensors", "--epochs", "1", "--lr", "1e-20")
    assert run_train(tmp_path, write_squares(tmp_path, 1), *flags, "--save-half").returncode == 0
    state = load_file(tmp_path / "run/model.safetensors")
    assert torch.equal(state["backbone.body.bn1.running_var"], norm.running_var)
    assert state["backbone.body.layer1.0.conv1.weight"].dtype == torch.float16
    assert (state["backbone.body.conv1.weight"].dtype == torch.float16) == (weight_scale == 1)
    (actual,) = nopad.Detector(tmp_path / "run/model.safetensors")([torch.rand(3, 50, 60)])
    assert len(actual["boxes"])
