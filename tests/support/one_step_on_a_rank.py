"""Run by torchrun: saves this rank's gradients from one step, and its weights after three."""

import sys
from pathlib import Path

import torch

import nopad
from losses import inject_sampler_keys
from models import make_random_images, make_random_targets, make_small_rcnn
from nopad._training import trainer
from nopad._training.config import TrainConfig
from nopad._utils.distributed import init_distributed


def make_model():
    """Return a small R-CNN whose sampling of anchors and proposals is deterministic."""
    torch.manual_seed(0)
    torchvision_model = make_small_rcnn(stages=(1, 2), heads=("mask", "keypoint")).double()
    return inject_sampler_keys(nopad.from_torchvision(torchvision_model)).train()


def make_batch(rank):
    """Return the images and targets of `rank`. Those of rank 1 have no objects."""
    torch.manual_seed(rank)
    images = make_random_images([(97, 131), (80, 64)][rank:], torch.float64)
    return nopad.ImageBatch.from_list(images), make_random_targets(
        images, box_counts=[0] if rank else [2, 1]
    )


if __name__ == "__main__":
    with init_distributed(torch.device("cpu")) as world:
        model = make_model()
        config = TrainConfig(
            epochs=1,
            batch_size=1,
            batch_pixels=None,
            lr=1e-3,
            weight_decay=0,
            schedule="constant",
            warm_up=0,
            min_size=[1],
            max_size=1,
            augment=[],
            precision="float32",
            seed=0,
            max_grad_norm=torch.inf,
        )
        rank_trainer, gradients_per_step = trainer.Trainer(model, config, world), []
        for _ in range(3):
            loss_names = list(rank_trainer.step(*make_batch(world.rank), lr=1e-3, files=[]))
            gradients_per_step.append([parameter.grad.clone() for parameter in model.parameters()])
        torch.save(
            (loss_names, gradients_per_step[0], model.state_dict()),
            Path(sys.argv[1], str(world.rank)),
        )
