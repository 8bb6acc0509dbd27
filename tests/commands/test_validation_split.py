"""Tests how a run chooses validation images, and that it does not train on them."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance
from safetensors import safe_open
from safetensors.torch import load_file

import nopad
from commands import run_nopad
from nopad._data.duplicates import merge_copies
from nopad._data.labels import Annotation, LabeledDataset, LabeledImage
from nopad._data.splits import hold_out
from nopad._evaluation.metrics import Evaluation
from nopad._training import run as training_run
from training_runs import (
    BOX,
    FIXTURES,
    TINY_YOLO,
    make_sample_image,
    record_run,
    write_dataset,
    write_released_dataset,
)

pytestmark = pytest.mark.cpu_only


def record_training(data_yaml, output, *flags, optimize=False):
    common_flags = ("--weights", TINY_YOLO, "--data", data_yaml, "--output", output, "--epochs", 1)
    return record_run(*common_flags, *flags, optimize=optimize)


def read_best_threshold(file):
    """Return the stored score threshold that maximized F1 in validation, or None."""
    with safe_open(file, "pt") as tensors:
        return json.loads(tensors.metadata().get("best_threshold", "null"))


@pytest.mark.parametrize(("image_count", "training_count"), [(1, 1), (4, 4), (5, 4), (20, 16)])
def test_default_holdout_gives_report_and_best_model(image_count, training_count, tmp_path):
    data_yaml = write_dataset(tmp_path / "data", [f"0 {BOX}"] * image_count)
    initial_run = record_training(data_yaml, output := tmp_path / "run")
    assert len(set(initial_run.files)) == training_count
    assert (output / "best.safetensors").exists()
    report = (output / "report.html").read_text()
    assert f"On {image_count - training_count or image_count} images" in report
    assert ("its training images" in report) == (image_count == training_count)
    moved_data = data_yaml.parent.rename(tmp_path / "moved")
    resumed_run = record_run("--output", output, "--resume", "--epochs", 2, "--data", moved_data)
    assert {file.name for file in resumed_run.files} == {file.name for file in initial_run.files}


def test_evaluate_val_fraction_selects_training_holdout(tmp_path):
    data_yaml = write_dataset(
        tmp_path / "data", [f"{index % 2} {BOX}" for index in range(10)], names="ab"
    )
    run = record_training(data_yaml, tmp_path / "run", "--seed", 3)
    model = tmp_path / "run/best.safetensors"
    nopad.evaluate(model, data=data_yaml, val_fraction=0.2, seed=3, report=tmp_path / "scores")
    report = (tmp_path / "scores/report.html").read_text()
    evaluated_files = {file for file in data_yaml.parent.glob("images/*") if file.name in report}
    assert evaluated_files == set(data_yaml.parent.glob("images/*")) - set(run.files)
    assert len(evaluated_files) == 2


def test_val_fraction_0_trains_on_every_image(tmp_path):
    data_yaml = write_dataset(tmp_path / "data", [f"0 {BOX}"] * 10)
    assert len(set(record_training(data_yaml, tmp_path / "run", "--val-fraction", 0).files)) == 10
    assert not (tmp_path / "run/best.safetensors").exists()


@pytest.mark.parametrize("split", ["the training images", "background"])
def test_unusable_validation_split_is_replaced_by_holdout(split, tmp_path):
    write_dataset(tmp_path / "other", ["", ""], first_seed=50)
    directory = str(tmp_path / "other/images") if split == "background" else "images"
    data_yaml = write_dataset(tmp_path / "data", [f"0 {BOX}"] * 10, val=directory)
    assert len(set(record_training(data_yaml, tmp_path / "run").files)) == 8
    assert "On 2 images" in (tmp_path / "run/report.html").read_text()
    record_run("--output", tmp_path / "run", "--resume", "--epochs", 2, optimize=False)


def test_copies_of_validation_images_are_not_trained_on(tmp_path):
    write_dataset(tmp_path / "other", [f"0 {BOX}"] * 3, first_seed=8)
    data_yaml = write_dataset(
        tmp_path / "data", [f"0 {BOX}"] * 10, val=str(tmp_path / "other/images")
    )
    run = record_training(data_yaml, tmp_path / "run")
    assert {int(file.stem) for file in run.files} == set(range(8))
    assert "Warning" not in run.stderr


def make_dataset(files, classes_per_image=None):
    """Each letter of a string in `classes_per_image` is the class of one object."""
    images = [
        LabeledImage(file, (48, 64), [Annotation("", name, (0, 0, 9, 9)) for name in names])
        for file, names in zip(files, classes_per_image or ["a"] * len(files), strict=True)
    ]
    return LabeledDataset(Path("labels"), {name: name for name in "abcd"}, images)


COPY_MAKERS = {
    "identical": lambda sample, index: (f"x{index * 7}.png", sample),
    "reencoded": lambda sample, index: (f"x{index * 7}.jpg", sample.resize((96, 72))),
    "flipped": lambda sample, index: (f"x{index * 7}.png", sample.transpose(index % 7)),
    "darker": lambda sample, index: (f"x{index}.jpg", ImageEnhance.Brightness(sample).enhance(0.7)),
    "suffix": lambda sample, index: (f"photo{index}_aug_1.png", sample.rotate(20)),
    "prefix": lambda sample, index: (f"aug_0_photo{index}.png", sample.rotate(20)),
}


@pytest.mark.parametrize("dataset_count", [1, 2])
@pytest.mark.parametrize("variant", COPY_MAKERS)
def test_hold_out_keeps_copies_in_one_split(variant, dataset_count, tmp_path):
    pairs = []
    for index in range(15):
        name, copy = COPY_MAKERS[variant](sample := make_sample_image(index), index)
        sample.save(tmp_path / f"photo{index}.png")
        copy.save(tmp_path / name)
        pairs.append((tmp_path / f"photo{index}.png", tmp_path / name))
    file_lists = list(zip(*pairs, strict=True)) if dataset_count == 2 else [sum(pairs, ())]
    _, validation = hold_out(list(map(make_dataset, file_lists)), fraction=0.2, seed=0)
    held_out = {image.file for image in validation.images}
    assert Counter(len(held_out & set(pair)) for pair in pairs) == {2: 3, 0: 12}


@pytest.mark.parametrize("camera_count", [1, 2, 3])
def test_hold_out_splits_frames_of_fixed_cameras(camera_count, tmp_path):
    files = [tmp_path / f"{index}.png" for index in range(20 * camera_count)]
    for index, file in enumerate(files):
        frame = make_sample_image(index // 20, (96, 128))
        frame.paste(Image.new("RGB", (6, 6), "white"), (6 * (index % 20), 40))
        frame.save(file)
    (training,), validation = hold_out([make_dataset(files)], fraction=0.2, seed=0)
    assert 0.15 <= len(validation.images) / len(files) <= 0.3
    assert {int(image.file.stem) // 20 for image in training.images} == set(range(camera_count))


def test_merge_copies_finds_copies_among_fixed_camera_frames(tmp_path):
    files = [tmp_path / f"{index}.png" for index in range(340)]
    for index in range(20):
        make_sample_image(index + 1).save(files[index])
        make_sample_image(index + 1).transpose(index % 7).save(files[-1 - index])
    for index in range(20, 320):
        frame = make_sample_image(0)
        frame.putpixel((index % 64, index // 64), (255, 0, 255))
        frame.save(files[index])
    expected = [*range(320), *reversed(range(20))]
    assert merge_copies(np.arange(len(files)), files).tolist() == expected


@given(
    classes_per_image=st.lists(
        st.sampled_from(["a"] * 8 + ["", "ab", "b", "c", "cd"]), min_size=20, max_size=60
    ),
    seed=st.integers(0, 99),
)
def test_hold_out_keeps_all_classes_in_train_and_frequent_classes_in_val(classes_per_image, seed):
    files = [Path(f"absent/{index}.png") for index in range(len(classes_per_image))]
    (training,), validation = hold_out(
        [make_dataset(files, classes_per_image)], fraction=0.2, seed=seed
    )
    train_classes, val_classes = (
        {annotation.category for image in dataset.images for annotation in image.annotations}
        for dataset in (training, validation)
    )
    counts = Counter("".join(classes_per_image))
    assert train_classes == set(counts)
    assert val_classes >= {name for name, count in counts.items() if count >= 5}
    assert sorted(image.file for image in training.images + validation.images) == sorted(files)
    assert len(validation.images) <= round(0.2 * len(files))


def mock_validation(monkeypatch, *epoch_results):
    """Make each epoch's validation return the next (AP, threshold) of `epoch_results`."""
    remaining = iter(epoch_results)

    def return_next_result(detector, dataset, world):
        ap, threshold = next(remaining)
        return Evaluation(dataset, {"AP": ap}, threshold=threshold)

    monkeypatch.setattr(training_run, "evaluate_detector", return_next_result)


def test_saved_models_store_threshold_of_their_epoch(tmp_path, monkeypatch):
    data_yaml, output = write_dataset(tmp_path / "data", [f"0 {BOX}"] * 5), tmp_path / "run"
    files = (output / "best.safetensors", output / "model.safetensors")
    mock_validation(monkeypatch, (0.1, 0.11), (0.3, 0.22), (0.2, 0.33), (0.0, None), (0.3, 0.55))
    record_training(data_yaml, output, "--epochs", 3, "--save-half", "--ema")
    assert list(map(read_best_threshold, files)) == [0.22, 0.33]
    for epochs, expected in ((3, [0.22, 0.33]), (4, [0.22, None]), (5, [0.55, 0.55])):
        record_run("--output", output, "--resume", "--epochs", epochs, optimize=False)
        assert list(map(read_best_threshold, files)) == expected
    record_training(data_yaml, tmp_path / "tuned", "--weights", files[0], "--val-fraction", 0)
    assert read_best_threshold(tmp_path / "tuned/model.safetensors") is None


def test_stored_threshold_matches_evaluate(tmp_path):
    data_yaml = write_dataset(tmp_path / "data", [f"0 {BOX}"] * 10)
    best = nopad.train(
        weights=TINY_YOLO, data=data_yaml, output=tmp_path / "run", epochs=4, batch_size=2
    )
    for file in (best, best.with_name("model.safetensors")):
        expected = nopad.evaluate(file, data=data_yaml, val_fraction=0.2)["threshold"]
        assert read_best_threshold(file) == expected > 0


@pytest.mark.parametrize(("name", "training_count"), [("unsplit", 10), ("held_out", 5)])
def test_checkpoint_of_earlier_release_resumes_with_same_augmentation_and_size(
    name, training_count, tmp_path
):
    data_yaml, fixture = (
        write_released_dataset(tmp_path / "data"),
        FIXTURES / f"checkpoint_{name}.pt",
    )
    (output := tmp_path / "run").mkdir()
    shutil.copy(fixture, output / "checkpoint.pt")
    result = run_nopad("train", "--output", output, "--resume", "--data", data_yaml)
    assert result.returncode == 0, result.stderr
    expected = torch.load(fixture)["model"]["tensors"]
    torch.testing.assert_close(load_file(output / "model.safetensors"), expected, rtol=0, atol=0)
    for epochs in (2, 3):
        run = record_run("--output", output, "--resume", "--data", data_yaml, "--epochs", epochs)
        assert (len(set(run.files)), set(run.sizes)) == (training_count, {(160, 160)})
        assert "Augmentation: flip" in run.stdout
    assert ("AP50" in (output / "epochs.csv").read_text()) == (name == "held_out")
    # The export's letterbox is 64 x 160, but the model must detect at its training size.
    options = {"score_threshold": 0, "nms_threshold": 1, "detections_per_image": 999}
    (detections,) = nopad.Detector(output / "model.safetensors", **options)(
        data_yaml.parent / "images/0.png"
    )
    assert len(detections["scores"]) == 20 * 20 + 10 * 10  # grid cells at strides 8 and 16
