"""Samples the random augmentation parameters of each image."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from nopad import _C
from nopad._training.config import TrainConfig

Size = tuple[int, int]  # height, width

AUGMENTATIONS = ("flip", "crop", "colour", "scale", "mosaic", "vertical-flip", "quarter-turn")
MAX_SCALE = 1.4

_MIN_CROP_FRACTION = 0.55
_MOSAIC_PROBABILITY = 0.5

# The tiles of this many images are shuffled together, so that each image is decoded only once.
TILE_GROUP_SIZE = 4


@dataclass(frozen=True)
class AugmentParams:
    """The parameters of one training sample: crop, resize, transpose, then flip."""

    index: int  # the index of the image in the dataset
    crop_origin: Size  # y, x
    crop_size: Size
    size: Size  # the height and width of the augmented image
    hflip: bool
    color_factors: tuple[float, ...]  # brightness, contrast and saturation, or empty
    antialias: bool = False
    vflip: bool = False
    is_transposed: bool = False
    # A mosaic's four crops, each with its (y, x) in the output. They replace this sample's crop.
    pieces: tuple[tuple[Size, "AugmentParams"], ...] = ()
    seed: int = 0  # seeds the user's `transform` of `nopad.train`

    @property
    def pixel_count(self) -> int:
        return math.prod(self.size)

    @property
    def image_indices(self) -> list[int]:
        return [piece.index for _, piece in self.pieces] or [self.index]

    @property
    def swaps_left_and_right(self) -> bool:
        return self.hflip ^ self.vflip ^ self.is_transposed

    def untranspose(self, size: Size) -> Size:
        """Convert an output `size` to the size before the transpose."""
        return size[::-1] if self.is_transposed else size

    def transform_points(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Map (x, y) `points` from the source image to the augmented image."""
        resized = self.untranspose(self.size)
        scaled = (points - self.crop_origin[::-1]) * resized[::-1] / self.crop_size[::-1]
        transposed: NDArray[np.float64] = scaled[..., ::-1] if self.is_transposed else scaled
        return np.where((self.hflip, self.vflip), self.size[::-1] - transposed, transposed)


def sample_augmentation(
    index: int, size: Size, config: TrainConfig, rng: Generator
) -> AugmentParams:
    origin, crop_size = (0, 0), size
    if "crop" in config.augment and rng.random() < 0.5:
        height, width = (math.ceil(extent * rng.uniform(_MIN_CROP_FRACTION, 1)) for extent in size)
        crop_size = (height, width)
        origin = (int(rng.integers(size[0] - height + 1)), int(rng.integers(size[1] - width + 1)))
    short_side = config.min_size[rng.integers(len(config.min_size))]
    hflip = "flip" in config.augment and rng.random() < 0.5
    color_factors: tuple[float, ...] = ()
    if "colour" in config.augment:
        color_factors = tuple(rng.uniform(1 - jitter, 1 + jitter) for jitter in (0.3, 0.3, 0.5))
    scale = MAX_SCALE ** rng.uniform(-1, 1) if "scale" in config.augment else 1
    vflip = "vertical-flip" in config.augment and rng.random() < 0.5
    quarter_turns = int(rng.integers(4)) if "quarter-turn" in config.augment else 0
    height, width = config.compute_resized_size(crop_size, short_side, scale)
    if quarter_turns % 2 and not config.fixed_size:
        height, width = width, height
    hflip, vflip = hflip ^ (quarter_turns in (1, 2)), vflip ^ (quarter_turns >= 2)
    size, is_transposed = (height, width), quarter_turns % 2 == 1
    return AugmentParams(
        index, origin, crop_size, size, hflip, color_factors, config.antialias, vflip, is_transposed
    )


def add_mosaics(samples: Sequence[AugmentParams], rng: Generator) -> list[AugmentParams]:
    """Replace about half of `samples` with a 2x2 mosaic of that sample and three random ones."""

    def sample_mosaic(sample: AugmentParams) -> AugmentParams:
        if min(sample.size) < 2 or rng.random() >= _MOSAIC_PROBABILITY:
            return sample
        cuts = ((extent, math.ceil(rng.uniform(0.3, 0.7) * (extent - 1))) for extent in sample.size)
        y_spans, x_spans = ([(0, cut), (cut, extent - cut)] for extent, cut in cuts)
        sources = [sample, *(samples[index] for index in rng.integers(len(samples), size=3))]
        cells = zip(rng.permutation(4), product(y_spans, x_spans), strict=True)
        pieces = tuple(
            ((y, x), _crop_piece(sources[index], (height, width), rng))
            for index, ((y, height), (x, width)) in cells
        )
        return replace(sample, pieces=pieces)

    return list(map(sample_mosaic, samples))


def _crop_piece(sample: AugmentParams, size: Size, rng: Generator) -> AugmentParams:
    """Crop `size` output pixels from `sample`, which is upscaled only if it is too small."""
    fractions = np.divide(sample.untranspose(size), sample.untranspose(sample.size))
    crop = np.rint(fractions / max(fractions.max(), 1) * sample.crop_size).clip(1).astype(int)
    y, x = (sample.crop_origin + rng.integers(sample.crop_size - crop + 1)).tolist()
    return replace(sample, crop_origin=(y, x), crop_size=tuple(crop.tolist()), size=size)


def sample_tiles(
    order: Sequence[int], sizes: Sequence[Size], tile: int, config: TrainConfig, rng: Generator
) -> Iterator[list[AugmentParams]]:
    """Yield shuffled groups of samples: each full image, and its inference tiles with jitter."""

    def jitter(start: int, length: int, extent: int) -> int:
        # Clamping, unlike resampling, keeps tiles at the image's edges frequent.
        start += int(rng.integers(-length // 2, length // 2 + 1))
        return min(max(start, 0), extent - length)

    for start in range(0, len(order), TILE_GROUP_SIZE):
        samples = []
        for index in order[start : start + TILE_GROUP_SIZE]:
            _, *rects = _C.compute_tile_rects(sizes[index], tile, True)  # skip the full image
            samples.append(sample_augmentation(index, sizes[index], config, rng))
            for rect in rects:
                square = sample_augmentation(index, (tile, tile), config, rng)
                crop = (
                    min(square.crop_size[0], rect.size[0]),
                    min(square.crop_size[1], rect.size[1]),
                )
                y, x = map(jitter, (rect.y, rect.x), crop, sizes[index])
                size = square.size
                if not config.fixed_size:
                    height, width = (crop[axis] * tile // square.crop_size[axis] for axis in (0, 1))
                    covered = square.untranspose((height, width))
                    size = _C.compute_resized_tile_size(covered, tile, size, config.size_multiple)
                samples.append(replace(square, crop_origin=(y, x), crop_size=crop, size=size))
        yield [samples[index] for index in rng.permutation(len(samples))]
