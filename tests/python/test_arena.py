"""CPU training reuses activation memory from a pool (the arena), and frees it afterwards."""

import os
import resource
from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead

import nopad

pytestmark = pytest.mark.cpu_only

FEATURE_MAP_BYTES = 512 * 512 * 64 * 4
IMAGES = [torch.rand(3, 512, 512)]
TARGETS = [{"boxes": torch.tensor([[9.0, 9, 99, 99]]), "labels": torch.tensor([1])}]


def get_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.fixture
def training_model():
    backbone = nn.Sequential(
        *(nn.Conv2d(3, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 1), nn.ReLU(), nn.Conv2d(64, 8, 8, 8))
    )
    backbone.out_channels = 8
    anchors = AnchorGenerator(((8,),), (1.0,))
    head = FCOSHead(8, num_anchors=1, num_classes=2, num_convs=0)
    model = nopad.from_torchvision(
        FCOS(
            backbone, num_classes=2, min_size=512, max_size=512, anchor_generator=anchors, head=head
        )
    )
    compute_gradients(model)
    return model


def compute_gradients(model):
    model.zero_grad()
    sum(model(IMAGES, TARGETS).values()).backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


def fork_and_wait():
    if not (child_pid := os.fork()):
        os._exit(0)
    os.waitpid(child_pid, 0)


def test_training_steps_reuse_memory_and_give_equal_gradients(training_model):
    expected_gradients = compute_gradients(training_model)
    initial_resident_bytes = get_resident_bytes()
    for _ in range(4):
        torch.testing.assert_close(
            compute_gradients(training_model), expected_gradients, rtol=0, atol=0
        )
    assert get_resident_bytes() - initial_resident_bytes < FEATURE_MAP_BYTES


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize(
    "end_training",
    [
        lambda model: model.eval(),
        lambda model: fork_and_wait(),
        lambda model: nopad.Detector()(IMAGES[0][:, :9]),
    ],
    ids=["eval", "fork", "Detector"],
)
def test_arena_is_freed_when_training_ends(training_model, end_training):
    initial_resident_bytes = get_resident_bytes()
    end_training(training_model)
    assert initial_resident_bytes - get_resident_bytes() > 2 * FEATURE_MAP_BYTES
