"""Runs the shell commands of the manual, in a directory with the input files that they use."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

import nopad
from commands import NOPAD_DETECT, SAMPLES, run_nopad, write_squares
from models import make_small_rcnn
from query_models import make_processor, make_transformers_model
from tiny_yolo import export_tiny_yolo
from video_fixtures import encode_video

ROOT = Path(__file__).parents[2]
ORIGINAL_GET_MODEL = torchvision.models.get_model
# test_docs.py runs these pages, together with their Python code.
SKIPPED_PAGES = {"fine-tuning.md", "from-torchvision.md"}
# Lines that run these programs are skipped. tests/install and test_ray_example.py cover them.
SKIPPED_PROGRAMS = {"make", "cmake", "pip", "tar", "yolo", "python"}


def extract_shell_commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.split()[0] not in SKIPPED_PROGRAMS]


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.name not in SKIPPED_PAGES and extract_shell_commands(page)
]


def write_coco_dataset(directory, *annotation_names):
    (directory / "images").mkdir(parents=True)
    document = write_squares(directory / "images", 2)
    document["categories"] = [{"id": 7, "name": "person"}]
    for name in annotation_names:
        (directory / name).write_text(json.dumps(document))


def write_yolo_dataset(directory):
    for split in ("train", "val"):
        for name in ("images", "labels"):
            (directory / split / name).mkdir(parents=True)
        image = Image.new("RGB", (96, 64), "white")
        image.paste("red" if split == "train" else "blue", (24, 16, 72, 48))
        image.save(directory / split / "images/0.png")
        (directory / split / "labels/0.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    (directory / "data.yaml").write_text(
        "train: train/images\nval: val/images\nnames: [cat, dog]\n"
    )


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    write_coco_dataset(directory, "train.json", "val.json")
    write_coco_dataset(directory / "pennfudan", "train.json")
    write_coco_dataset(directory / "coco", "instances_train.json")
    for name in (".", "survey", "my-export"):
        write_yolo_dataset(directory / name)
    sample_image = Image.open(SAMPLES / "astronaut.png").resize((96, 96))
    for name in ("photos", "folder", "directory"):
        shutil.copytree(directory / "images", directory / name)
    for name in ("photo.jpg", "photos/person.jpg", "field.tif"):
        sample_image.save(directory / name)
    encode_video(directory / "clip.mp4", [np.array(sample_image)] * 2)
    for name in ("best.onnx", "yolo11n.onnx"):
        export_tiny_yolo(directory / name)
    torchvision_model = make_small_rcnn(stages=(1,))
    torchvision_model.roi_heads.box_predictor.cls_score.bias.data[1] = (
        20  # confident "cat" detections
    )
    model = nopad.from_torchvision(torchvision_model)
    model.class_names = ["background", "cat", "dog", "person"]
    nopad.save(model, directory / "model.safetensors")
    # A local directory with the Hub id as its path prevents a download of the real DETR.
    for component in (make_transformers_model("detr"), make_processor("detr")):
        component.save_pretrained(directory / "facebook/detr-resnet-50")
    return directory


def get_model_without_download(name, weights=None, **options):
    """Return a small model with random weights in place of torchvision's published ones."""
    if weights is None:
        return ORIGINAL_GET_MODEL(name, **options)
    predictor = FastRCNNPredictor(40, len(weights.meta["categories"]))
    return make_small_rcnn(stages=(1,), box_predictor=predictor)


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program != "nopad":
        environment = os.environ | {"PATH": f"{NOPAD_DETECT.parent}:{os.environ['PATH']}"}
        shell = ["bash", "-o", "pipefail", "-c", line]
        return subprocess.run(shell, env=environment, capture_output=True, text=True, check=False)
    return run_nopad(*arguments, *(["--epochs", "1"] if arguments[0] == "train" else []))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_shell_commands_succeed(page, example_directory, tmp_path, monkeypatch):
    shutil.copytree(example_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torchvision.models, "get_model", get_model_without_download)
    for line in extract_shell_commands(page):
        if "old.pth" in line:
            torchvision_model = ORIGINAL_GET_MODEL(
                "maskrcnn_resnet50_fpn", weights_backbone=None, num_classes=2
            )
            torch.save(torchvision_model.state_dict(), "old.pth")
        if line.startswith("nopad train") and "--output run" in line:
            shutil.rmtree("run", ignore_errors=True)  # each example starts a new run
        elif "run/best.safetensors" in line and not Path("run").exists():
            Path("run").mkdir()
            shutil.copy("model.safetensors", "run/best.safetensors")
        result = run_command(line)
        assert result.returncode == 0, f"{line}\n{result.stderr}"
