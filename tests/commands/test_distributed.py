"""Tests training, evaluation and detection on two gloo ranks on loopback."""

import json
import shutil

import pytest
import torch

import nopad
import one_step_on_a_rank as rank_script
from commands import SAMPLES, data_flags, run_nopad, run_ranks, write_squares
from nopad import read_image


def test_ranks_average_gradients_and_keep_equal_weights(tmp_path):
    result = run_ranks(rank_script.__file__, tmp_path)
    assert result.returncode == 0, result.stderr
    # Each rank saves (loss names, first gradients, final state_dict).
    rank0_results, rank1_results = (torch.load(tmp_path / str(rank)) for rank in (0, 1))
    assert rank0_results[0] == rank1_results[0]
    torch.testing.assert_close(rank0_results[1:], rank1_results[1:], rtol=0, atol=0)
    model = rank_script.make_model()
    model.transform._skip_resize = True  # Trainer.step does not resize images either
    gradients_per_rank = [
        torch.autograd.grad(
            sum(model(*rank_script.make_batch(rank)).values()), list(model.parameters())
        )
        for rank in (0, 1)
    ]
    torch.testing.assert_close(
        rank0_results[1],
        [
            (gradient0 + gradient1) / 2
            for gradient0, gradient1 in zip(*gradients_per_rank, strict=True)
        ],
    )


def test_training_under_torchrun_resumes_to_the_same_weights(tmp_path):
    document = write_squares(tmp_path, 5)
    del document["annotations"][1:]
    flags = ("-m", "nopad", "train", *data_flags(tmp_path, document), "--weights", "none")
    flags += ("--arch", "maskrcnn_resnet18_small", "--min-size", 48, "--batch-size", 1)
    flags += ("--val-annotations", tmp_path / "labels.json", "--schedule", "constant")
    flags += ("--warm-up", 0)
    for name, epochs in (("uninterrupted", 2), ("resumed", 1), ("resumed", 2)):
        result = run_ranks(*flags, "--output", tmp_path / name, "--epochs", epochs, "--resume")
        assert result.returncode == 0, result.stderr
        assert result.stdout.count(f"epoch {epochs}/{epochs}") == 1
    models = (
        nopad.load(tmp_path / name / "model.safetensors") for name in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


@pytest.fixture
def image_paths(tmp_path):
    names = ("astronaut.png", "camera.png", "rocket.jpg")
    return [shutil.copyfile(SAMPLES / name, tmp_path / name) for name in names]


def test_sharded_evaluation_counts_each_image_once(tmp_path, image_paths):
    document = {"categories": [{"id": 1, "name": "person"}], "images": [], "annotations": []}
    for id, file in enumerate(image_paths):
        document["images"].append({"id": id, "file_name": file.name})
        for x1, y1, x2, y2 in nopad.Detector()([read_image(file)])[0]["boxes"][::2].tolist():
            box = [x1, y1, (x2 - x1) * 0.8, y2 - y1]
            document["annotations"].append({"image_id": id, "category_id": 1, "bbox": box})
    flags = ("evaluate", *data_flags(tmp_path, document))
    unsharded, sharded = run_nopad(*flags), run_ranks("-m", "nopad", *flags)
    assert 0.1 < float(unsharded.stdout.split()[1]) < 0.9
    assert sharded.stdout.endswith(unsharded.stdout)
    assert sharded.stdout.count("AP75") == 1


def test_sharded_detection_writes_the_same_file(tmp_path, image_paths):
    flags = ("detect", *image_paths, tmp_path / "absent.png", image_paths[0], "--json")
    assert run_nopad(*flags, tmp_path / "unsharded.json").returncode == 1
    assert run_ranks("-m", "nopad", *flags, tmp_path / "sharded.json").returncode != 0
    unsharded, sharded = (
        (tmp_path / f"{name}.json").read_text() for name in ("unsharded", "sharded")
    )
    assert len(json.loads(unsharded)) == 5
    assert sharded == unsharded
