"""Runs the code of the guides, and checks the links of all pages."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import torchvision

import nopad
from commands import run_nopad, write_squares
from models import make_small_rcnn
from nopad._cli import convert, train

ROOT = Path(__file__).parents[2]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def read_commands(page):
    lines = "".join(read_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line) for line in lines]


@pytest.fixture
def dataset_directory(tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    document = write_squares(tmp_path / "images", 2)
    document["categories"][0]["id"] = 1
    for annotation in document["annotations"]:
        annotation["category_id"] = 1
    for name in ("train.json", "val.json"):
        (tmp_path / name).write_text(json.dumps(document))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_fine_tuning_guide_commands_succeed(dataset_directory, monkeypatch):
    *cpu_commands, gpu_command = read_commands("fine-tuning.md")
    for _, *arguments in cpu_commands:
        epoch_flags = ["--epochs", "1"] if arguments[0] == "train" and "--data" in arguments else []
        result = run_nopad(*arguments, *epoch_flags)
        assert result.returncode == 0, result.stderr
    assert "epoch 3/3" in result.stdout
    assert len(list(dataset_directory.glob("*/*.boxes.jpg"))) == 2
    assert len(list(dataset_directory.glob("*/report.html"))) == 3
    assert nopad.Detector("tuned/best.safetensors").class_names == ["background", "square"]

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(train, "run", lambda flags: 7)  # a stub with a distinctive exit status
    assert run_nopad(*gpu_command[gpu_command.index("train") :]).returncode == 7


@pytest.mark.filterwarnings("ignore")
def test_torchvision_guide_code_succeeds(dataset_directory, monkeypatch):
    # A small random model replaces the COCO-pretrained Mask R-CNN of the guide.
    torchvision_model = make_small_rcnn(stages=(1,), heads=("mask",))
    initial_weight = torchvision_model.backbone.body.conv1.weight.clone()
    monkeypatch.setattr(
        torchvision.models.detection, "maskrcnn_resnet50_fpn", lambda **_: torchvision_model
    )
    guide_globals = {"__name__": "guide"}
    exec("\n".join(read_code_blocks("from-torchvision.md", "python")), guide_globals)
    assert not torch.equal(torchvision_model.backbone.body.conv1.weight, initial_weight)
    assert [sorted(result) for result in guide_globals["detections"]] == [
        ["boxes", "labels", "masks", "scores"]
    ] * 2
    metrics = guide_globals["trainer"].callback_metrics
    assert 0 < metrics["val_loss"] < 100
    assert 0 <= metrics["val_AP"] <= 1

    convert_by_arch_command, convert_by_constructor_command = read_commands("from-torchvision.md")
    next(dataset_directory.glob("lightning_logs/*/checkpoints/*.ckpt")).rename("last.ckpt")
    (dataset_directory / "model.safetensors").rename("earlier.safetensors")
    Path("my_model.py").write_text(
        "import nopad\nbuild = lambda: nopad.load('earlier.safetensors')"
    )
    assert run_nopad(*convert_by_constructor_command[1:]).returncode == 0
    torch.testing.assert_close(
        nopad.load("model.safetensors").state_dict(), torchvision_model.state_dict()
    )
    monkeypatch.setattr(convert, "run", lambda flags: 7)
    assert run_nopad(*convert_by_arch_command[1:]).returncode == 7


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda page: page.name
)
def test_links_resolve(page):
    for link_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / link_path if link_path else page
        assert file.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
            ]
