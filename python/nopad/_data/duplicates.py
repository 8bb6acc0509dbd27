"""Groups near-duplicate images, such as offline augmentations of one original image."""

import filecmp
import hashlib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nopad import _C
from nopad._images.files import UnreadableImageError, read_image_hwc
from nopad._utils.progress import Progress

GroupIds = NDArray[np.int64]  # for each image, the lowest index in its group
Indices = NDArray[np.int64]
Thumbnails = NDArray[np.float32]  # [images, size, size]

_AUGMENTATION = (
    r"(?:aug(?:mented)?|[hv]?flip(?:ped)?|mirror(?:ed)?|rot(?:ated?)?|crop(?:ped)?|blur(?:red)?|"
    r"nois[ey]|bright(?:ness)?|copy(?: of)?)\d*"
)
_COPY_SUFFIX = re.compile(rf"(?:_(?:jpe?g|png))?\.rf\..*|[ _.-]+{_AUGMENTATION}(?![a-z]).*")
_COPY_PREFIX = re.compile(rf"^{_AUGMENTATION}(?:[ _-]\d+(?=[ _-][a-z]))?[ _-]+")

_THUMBNAIL_SIZE = 16
# Thumbnails are rounded at this L2 norm, so their float32 dot products are exact on any machine.
_THUMBNAIL_NORM = 2048
_MIN_CORRELATIONS = (0.98, 0.995, 0.999)
_ORIENTATION_COUNT = 8  # by flips and quarter turns
_MAX_GROUP_FRACTION = 0.1  # of all images, for a group that is formed by similarity alone
_MAX_COMPARED_IMAGES = 50_000  # the comparison takes quadratic time
_IMAGES_PER_MATMUL = 256
_MAX_THREADS = 8  # each holds a decoded image


def get_original_name(file: Path) -> str:
    """Return the file name up to ".rf.", which Roboflow's augmented copies have in common."""
    return file.name.partition(".rf.")[0]


def group_by_key(keys: Sequence[Hashable]) -> GroupIds:
    return _merge_equal_keys(np.arange(len(keys)), keys)


def merge_copies(group_ids: GroupIds, files: Sequence[Path]) -> GroupIds:
    """Merge the groups of near-duplicates, which are detected by pixels and by file names.

    Names are ignored if they would put most images into one group. An oversized group is probably
    video from a static camera, so its images are regrouped with a higher correlation threshold.
    """
    digests, thumbnails = _read_fingerprints(files)
    group_ids = _merge_equal_keys(group_ids, digests)
    merged = _merge_equal_keys(group_ids, _find_original_stems(files))
    if _get_max_group_size(merged) <= max(len(files) // 2, _get_max_group_size(group_ids)):
        group_ids = merged
    if len(files) > _MAX_COMPARED_IMAGES:
        return group_ids
    max_size = min(max(_ORIENTATION_COUNT, int(_MAX_GROUP_FRACTION * len(files))), len(files) // 2)
    max_size = max(max_size, _get_max_group_size(group_ids))
    indices = np.arange(len(files))
    for min_correlation in _MIN_CORRELATIONS:
        merged = _merge_similar(group_ids, thumbnails, indices, min_correlation, max_size)
        is_oversized = _compute_group_sizes(merged) > max_size
        group_ids, indices = np.where(is_oversized, group_ids, merged), np.flatnonzero(is_oversized)
    return group_ids


def find_identical_files(files: Iterable[Path], others: Iterable[Path]) -> list[Path]:
    """Return those of `files` that have the same bytes as one of `others`."""
    candidates = defaultdict(list)
    for other in others:
        candidates[_compute_file_key(other)].append(other)
    return [
        file
        for file in files
        if any(
            filecmp.cmp(file, other, shallow=False) for other in candidates[_compute_file_key(file)]
        )
    ]


def _compute_file_key(file: Path) -> tuple[int, int]:
    """Return the file's length and the hash of its middle 16 KiB, since lengths often tie."""
    length = file.stat().st_size
    with file.open("rb") as stream:
        stream.seek(length // 2)
        return length, hash(stream.read(1 << 14))


def _get_max_group_size(group_ids: GroupIds) -> int:
    return int(np.bincount(group_ids).max(initial=0))


def _compute_group_sizes(group_ids: GroupIds) -> NDArray[np.int64]:
    """Return the size of each image's group."""
    return np.bincount(group_ids)[group_ids]


def _merge_pairs(group_ids: GroupIds, indices: Indices | int, other_indices: Indices) -> GroupIds:
    """Merge the groups of images indices[i] and other_indices[i], by vectorized union-find."""
    while ((ids := group_ids[indices]) != (other_ids := group_ids[other_indices])).any():
        parents = np.arange(len(group_ids))
        np.minimum.at(parents, np.maximum(ids, other_ids), np.minimum(ids, other_ids))
        while not np.array_equal(grandparents := parents[parents], parents):
            parents = grandparents
        group_ids = parents[group_ids]
    return group_ids


def _merge_equal_keys(group_ids: GroupIds, keys: Sequence[Hashable]) -> GroupIds:
    """Merge the groups of images with equal `keys`. A key of None matches no other."""
    index_by_key: dict[Hashable, int] = {}
    first_indices = [
        index if key is None else index_by_key.setdefault(key, index)
        for index, key in enumerate(keys)
    ]
    return _merge_pairs(group_ids, np.arange(len(keys)), np.array(first_indices, np.int64))


def _find_original_stems(files: Sequence[Path]) -> list[str | None]:
    """Return "img7" for "img7_aug2.jpg", "flipped_img7.jpg" and "img7.jpg" itself."""
    stems = [file.stem.lower() for file in files]
    original_stems = [_COPY_PREFIX.sub("", _COPY_SUFFIX.sub("", stem)) for stem in stems]
    # "apple_rot_1" and "apple_rot_2" are different images, unless there is also an "apple".
    known_stems = set(stems)
    copied_stems = {
        original
        for stem, original in zip(stems, original_stems, strict=True)
        if original != stem and (original in known_stems or re.search(r"\d", original))
    }
    return [original if original in copied_stems else None for original in original_stems]


def _read_fingerprints(files: Sequence[Path]) -> tuple[list[bytes | None], Thumbnails]:
    """Return a digest of each image's pixels, and its normalized thumbnail."""
    digests: list[bytes | None] = [None] * len(files)
    thumbnails = np.zeros((len(files), _THUMBNAIL_SIZE, _THUMBNAIL_SIZE), np.float32)

    def read_fingerprint(index: int) -> None:
        try:
            pixels = read_image_hwc(files[index]).contiguous().numpy()
        except UnreadableImageError:  # the dataset validator or the data loader reports it
            return
        digests[index] = hashlib.sha256(pixels.data).digest()
        gray = Image.fromarray(pixels).convert("L")
        values = np.asarray(gray.resize((_THUMBNAIL_SIZE,) * 2, Image.Resampling.BOX), np.float64)
        if values.std() >= 1:  # a uniform image keeps an all-zero thumbnail
            values -= values.mean()
            thumbnails[index] = np.rint(values * (_THUMBNAIL_NORM / np.linalg.norm(values)))

    pool = ThreadPoolExecutor(min(_MAX_THREADS, _C.available_cpu_count()))
    with pool, Progress(len(files), "finding copies") as progress:
        for _ in pool.map(read_fingerprint, range(len(files))):
            progress.update()
    return digests, thumbnails


def _merge_similar(
    group_ids: GroupIds,
    thumbnails: Thumbnails,
    indices: Indices,
    min_correlation: float,
    max_group_size: int,
) -> GroupIds:
    """Merge the images at `indices` whose thumbnails correlate under any flip or quarter turn.

    The images of a group that has grown past `max_group_size` are not compared further.
    """
    min_product = min_correlation * _THUMBNAIL_NORM**2
    with Progress(len(indices), "comparing images") as progress:
        while pending_count := len(indices):
            pending = thumbnails[indices]
            queries, vectors = pending[:_IMAGES_PER_MATMUL], pending.reshape(pending_count, -1)
            is_similar = np.zeros((len(queries), pending_count), bool)
            for oriented in (queries, queries.transpose(0, 2, 1)):
                for axes in ((), (1,), (2,), (1, 2)):
                    query_vectors = np.flip(oriented, axes).reshape(len(queries), -1)
                    is_similar |= query_vectors @ vectors.T >= min_product
            for index, is_match in zip(indices, is_similar, strict=False):
                group_ids = _merge_pairs(group_ids, index, indices[is_match])
            indices = indices[len(queries) :]
            indices = indices[_compute_group_sizes(group_ids)[indices] <= max_group_size]
            progress.update(pending_count - len(indices))
    return group_ids
