"""Plans an epoch's batches from the seed alone, so that all ranks and resumed runs agree."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from nopad._training.augmentation import (
    AugmentParams,
    Size,
    add_mosaics,
    sample_augmentation,
    sample_tiles,
)
from nopad._training.config import TrainConfig

Batch = list[AugmentParams]
Step = list[Batch]  # one optimizer step, with a batch for each rank


def plan_epoch(
    image_sizes: Sequence[Size], config: TrainConfig, epoch: int, rank_count: int
) -> list[Step]:
    rng = np.random.default_rng([config.seed, epoch])
    order = rng.permutation(len(image_sizes)).tolist()
    if config.tile:
        groups = list(sample_tiles(order, image_sizes, config.tile, config, rng))
    else:
        groups = [[sample_augmentation(index, image_sizes[index], config, rng) for index in order]]
    if config.has_mosaics(epoch):
        groups = [add_mosaics(group, rng) for group in groups]
    samples = [sample for group in groups for sample in group]
    if config.has_transform:
        samples = [replace(sample, seed=int(rng.integers(2**63))) for sample in samples]
    if config.batch_pixels:
        steps = list(_batch_by_pixels(samples, config.batch_pixels, rank_count))
    else:
        samples_per_step = config.batch_size * rank_count
        starts = range(0, len(samples), samples_per_step)
        steps = [
            _assign_to_ranks(samples[start : start + samples_per_step], rank_count)
            for start in starts
        ]
    # The last step repeats samples until every rank has one image. With batch norm each rank gets
    # two, which the statistics of a 1x1 feature map require, as in SSDlite.
    allows_two_images = config.batch_size > 1
    if config.batch_pixels:
        allows_two_images = 2 * samples[-1].pixel_count <= config.batch_pixels
    min_batch_size = 2 if config.has_batch_norm and allows_two_images else 1
    repeated_samples = cycle(samples)
    for batch in steps[-1]:
        batch += islice(repeated_samples, max(min_batch_size - len(batch), 0))
    return steps


def _count_pixels(batch: Batch) -> int:
    return sum(sample.pixel_count for sample in batch)


def _assign_to_ranks(samples: Sequence[AugmentParams], rank_count: int) -> Step:
    """Balance the pixel counts of the ranks, since step time is proportional to pixel count."""
    step: Step = [[] for _ in range(rank_count)]
    for sample in sorted(samples, key=lambda sample: -sample.pixel_count):
        min(step, key=_count_pixels).append(sample)
    return step


def _batch_by_pixels(samples: Batch, max_pixels: int, rank_count: int) -> Iterator[Step]:
    """Yield steps with at most `max_pixels` per rank. A larger image is a batch by itself."""
    step: Step = [[] for _ in range(rank_count)]
    for sample in samples:
        smallest_batch = min(step, key=_count_pixels)
        if smallest_batch and _count_pixels(smallest_batch) + sample.pixel_count > max_pixels:
            yield step
            step = [[] for _ in range(rank_count)]
        min(step, key=_count_pixels).append(sample)
    yield step
