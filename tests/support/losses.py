"""Reference R-CNN losses from torchvision.

nopad samples anchors and proposals by taking the top-k of random sort keys. These helpers give both
libraries the same keys, so that they select the same samples.
"""

from itertools import pairwise

import pytest
import torch
from torch import nn
from torchvision.models.detection import roi_heads

import nopad
from models import SIZES, make_random_images, make_random_targets, make_reference_model


def make_sampler_keys(count):
    """Return distinct sort keys that depend only on `count`."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(count)) / count


def inject_sampler_keys(model):
    """Make `model` sample with the deterministic sort keys of `make_sampler_keys`."""

    def generate_keys(*box_batches):
        offsets = [sum(starts) for starts in zip(*(x.offsets for x in box_batches), strict=True)]
        return torch.cat([make_sampler_keys(end - start) for start, end in pairwise(offsets)]).to(
            box_batches[0].device
        )

    model.generate_sampler_keys = generate_keys
    return model


class KeyedSampler:
    """Replaces torchvision's sampler: selects the highest keys, and records the sample counts."""

    def __init__(self, sampler):
        self.batch_size = sampler.batch_size_per_image
        self.positive_fraction = sampler.positive_fraction
        self.sample_counts, self.positive_counts = [], []

    def __call__(self, labels_per_image):
        (labels,) = labels_per_image
        order = make_sampler_keys(len(labels)).argsort(descending=True)
        positive_indices = order[labels[order] >= 1][
            : int(self.batch_size * self.positive_fraction)
        ]
        negative_indices = order[labels[order] == 0][: self.batch_size - len(positive_indices)]
        self.sample_counts.append(len(positive_indices) + len(negative_indices))
        self.positive_counts.append(len(positive_indices))
        zeros = torch.zeros(len(labels), dtype=torch.uint8)
        return [zeros.index_fill(0, positive_indices, 1)], [
            zeros.index_fill(0, negative_indices, 1)
        ]


def compute_reference_losses(reference, images, targets):
    """Compute each image's losses unbatched, and weight them as torchvision does in a batch."""
    rpn_sampler = reference.rpn.fg_bg_sampler = KeyedSampler(reference.rpn.fg_bg_sampler)
    box_sampler = reference.roi_heads.fg_bg_sampler = KeyedSampler(
        reference.roi_heads.fg_bg_sampler
    )
    visible_counts, to_heatmap = [], roi_heads.keypoints_to_heatmap
    cross_entropy = nn.functional.binary_cross_entropy_with_logits

    def count_visible(*arguments):
        heatmap_indices, is_visible = to_heatmap(*arguments)
        visible_counts.append(int(is_visible.sum()))
        return heatmap_indices, is_visible

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(roi_heads, to_heatmap.__name__, count_visible)
        # torchvision creates float32 objectness labels, which would make the loss float32.
        patch.setattr(
            nn.functional, cross_entropy.__name__, lambda x, y: cross_entropy(x, y.to(x.dtype))
        )
        losses_per_image = [
            reference([x], [target]) for x, target in zip(images, targets, strict=True)
        ]
    counts_by_loss = {
        "loss_objectness": rpn_sampler.sample_counts,
        "loss_rpn_box_reg": rpn_sampler.sample_counts,
        "loss_mask": box_sampler.positive_counts,
        "loss_keypoint": visible_counts,
    }
    losses = {}
    for name in losses_per_image[0]:
        counts = counts_by_loss.get(name, box_sampler.sample_counts)
        total = sum(x[name] * count for x, count in zip(losses_per_image, counts, strict=True))
        losses[name] = total / max(sum(counts), 1)
    return losses


def move_to_device(items, device):
    return [
        {k: v.to(device) for k, v in x.items()} if isinstance(x, dict) else x.to(device)
        for x in items
    ]


def run_hard_activations_on_device(reference, device):
    """Make the CPU model `reference` compute hardsigmoid and hardswish on `device`.

    torch's CUDA kernels for them round 1/6 to float32 even for float64 inputs.
    """
    for module in reference.modules():
        if isinstance(module, nn.Hardsigmoid | nn.Hardswish):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].to(device))
            module.register_forward_hook(lambda _, inputs, output: output.cpu())


def assert_same_training(
    source, box_counts, size_divisible, device, sizes=SIZES, **reference_options
):
    source = source.double().train()
    for module in source.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()
    images = make_random_images(sizes, torch.float64)
    targets = make_random_targets(images, box_counts)
    reference = make_reference_model(source, size_divisible, **reference_options)
    run_hard_activations_on_device(reference, device)
    expected = compute_reference_losses(reference, images, targets)
    model = inject_sampler_keys(nopad.from_torchvision(source.to(device), size_divisible))
    losses = model(move_to_device(images, device), move_to_device(targets, device))

    assert list(losses) == list(expected)
    torch.testing.assert_close(losses, expected, rtol=1e-9, atol=1e-12, check_device=False)
    gradients = []
    for module, result in ((model, losses), (reference, expected)):
        sum(result.values()).backward()
        gradients.append({name: value.grad.cpu() for name, value in module.named_parameters()})
    torch.testing.assert_close(*gradients, rtol=1e-7, atol=1e-11)
