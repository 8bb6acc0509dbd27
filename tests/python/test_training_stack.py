"""Wrapped models work with the common PyTorch training tools."""

import io
import pickle
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

import nopad
from losses import inject_sampler_keys, move_to_device
from models import assert_same_detections, make_random_images, make_random_targets, make_small_rcnn


@pytest.fixture
def model(device):
    torchvision_model = make_small_rcnn(stages=(1, 2), heads=("mask", "keypoint"))
    return nopad.from_torchvision(torchvision_model.to(device).train())


@pytest.fixture
def batch(device):
    """Return (images, targets) on `device`."""
    images = make_random_images()
    targets = make_random_targets(images, box_counts=(2, 0, 3, 1))
    return move_to_device(images, device), move_to_device(targets, device)


def call_with_fixed_seed(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


def compute_losses_and_gradients(model, batch):
    losses = call_with_fixed_seed(model, *batch)
    return losses, torch.autograd.grad(sum(losses.values()), list(model.parameters()))


def to_tv_tensors(image, target):
    size = image.shape[1:]
    return tv_tensors.Image(image), {
        "boxes": tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=size),
        "masks": tv_tensors.Mask(target["masks"]),
        "keypoints": tv_tensors.KeyPoints(target["keypoints"][..., :2], canvas_size=size),
        "labels": target["labels"],
        "image_id": 7,
        "note": "extra keys are ignored",
    }


@pytest.mark.filterwarnings("ignore:.*(pin_memory|fork)")
def test_collate_packs_tv_tensors_in_workers(model, batch, device):
    transform = v2.Compose([v2.RandomHorizontalFlip(p=1), v2.Resize(70)])
    cpu_samples = zip(*(move_to_device(items, "cpu") for items in batch), strict=True)
    samples = [transform(*to_tv_tensors(*pair)) for pair in cpu_samples]
    loader = DataLoader(
        samples, batch_size=4, collate_fn=nopad.collate, num_workers=2, pin_memory=True
    )
    ((images, targets),) = loader
    assert isinstance(images, nopad.ImageBatch)
    assert images.values.is_pinned() == torch.cuda.is_available()
    pure_images, pure_targets = zip(*v2.ToPureTensor()(samples), strict=True)

    def compute_losses(images, targets):
        tensors = [{k: v for k, v in x.items() if torch.is_tensor(v)} for x in targets]
        merged = [a | b for a, b in zip(targets, move_to_device(tensors, device), strict=True)]
        return call_with_fixed_seed(model, move_to_device(images, device), merged)

    torch.testing.assert_close(
        compute_losses(images, targets), compute_losses(pure_images, pure_targets)
    )


def test_forward_rejects_non_xyxy_boxes(model, batch):
    images, targets = batch
    boxes = tv_tensors.BoundingBoxes(targets[2]["boxes"], format="XYWH", canvas_size=(64, 64))
    targets[2]["boxes"] = boxes
    with pytest.raises(ValueError, match=r"targets\[2\]: boxes must be XYXY, got XYWH"):
        model(images, targets)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_grad_scaler_updates_weights(model, batch, device, dtype):
    float32_losses = call_with_fixed_seed(model, *batch)
    initial_state = deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.GradScaler(device.type, init_scale=64)
    with torch.autocast(device.type, dtype):
        losses = call_with_fixed_seed(model, *batch)
    torch.testing.assert_close(losses, float32_losses, rtol=0.25, atol=0.05)
    scaler.scale(sum(losses.values())).backward()
    scaler.step(optimizer)
    key = "backbone.body.conv1.weight"
    assert not torch.equal(model.state_dict()[key], initial_state[key])


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input):
        return checkpoint(self.inner, input, use_reentrant=False)


def test_activation_checkpointing_gives_same_gradients(model, batch):
    expected = compute_losses_and_gradients(model.double(), double_batch := to_double(batch))
    body = model.backbone.body
    body["layer2"] = Checkpointed(body["layer2"])
    torch.testing.assert_close(compute_losses_and_gradients(model, double_batch), expected)


def to_double(batch):
    return [image.double() for image in batch[0]], batch[1]


def assert_same_losses_and_gradients(model, reference, batch):
    """Compare in float64, because CUDA's float32 sums differ from run to run."""
    results = [
        compute_losses_and_gradients(x.double(), to_double(batch)) for x in (model, reference)
    ]
    torch.testing.assert_close(*results)
    model.float()
    reference.float()


def test_sync_batch_norm_matches_batch_norm(batch, device, tmp_path):
    model = nopad.from_torchvision(
        make_small_rcnn(norm=nn.BatchNorm2d, stages=(1,)).to(device).train()
    )
    sync_norm_model = deepcopy(nn.SyncBatchNorm.convert_sync_batchnorm(deepcopy(model)))
    input_types = []

    class RecordingNorm(nn.SyncBatchNorm):
        def forward(self, input):
            input_types.append(type(input))
            return super().forward(input)

    sync_norm_model.backbone.body.bn1.__class__ = RecordingNorm
    assert_same_losses_and_gradients(sync_norm_model, model, batch)
    assert input_types == [torch.Tensor]
    sync_norm_model.backbone.body.bn1.__class__ = nn.SyncBatchNorm
    nopad.save(deepcopy(sync_norm_model), tmp_path / "model.safetensors")
    actual = nopad.Detector(tmp_path / "model.safetensors", device=device)(batch[0])
    assert_same_detections(actual, move_to_device(model.eval()(batch[0]), "cpu"))


def test_deepcopy_ema_and_pickle_give_same_detections(model, batch):
    expected = model.eval()(batch[0])
    ema_model = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    ema_model.update_parameters(model)
    torch.save(model, buffer := io.BytesIO())
    buffer.seek(0)
    copies = (deepcopy(model), ema_model, torch.load(buffer, weights_only=False))
    with torch.no_grad():
        model.backbone.body.conv1.weight.zero_()
    for copy in copies:
        torch.testing.assert_close(copy(batch[0]), expected)
    images = nopad.ImageBatch.from_list(batch[0])
    torch.testing.assert_close(pickle.loads(pickle.dumps(images)).unbind(), batch[0])


@pytest.mark.parametrize("training", [True, False])
def test_return_both_runs_backbone_once(model, batch, training):
    expected = inject_sampler_keys(model)(*batch), model.eval()(batch[0])
    backbone_calls = []
    model.backbone.register_forward_hook(lambda *_: backbone_calls.append(1))
    losses, actual = model.train(training)(*batch, return_both=True)
    torch.testing.assert_close(losses, expected[0], rtol=1e-3, atol=1e-5)
    assert_same_detections(actual, move_to_device(expected[1], "cpu"))
    assert len(backbone_calls) == 1


def test_compact_masks_paste_to_full_masks(model, batch, device):
    full_results = model.eval()(batch[0])
    model.compact_masks = True
    for detect in (model, nopad.Detector(model, device=device, compact_masks=True)):
        for image, actual, expected in zip(batch[0], detect(batch[0]), full_results, strict=True):
            assert "masks" not in actual
            masks = nopad.ops.paste_masks(actual["box_masks"], actual["boxes"], image.shape[1:])
            torch.testing.assert_close(masks, expected["masks"], atol=1e-3, rtol=0)


def test_torch_compile_gives_same_results(model, batch):
    compiled = torch.compile(model)
    assert_same_losses_and_gradients(compiled, model, batch)
    torch.testing.assert_close(compiled.eval()(batch[0]), model(batch[0]))
