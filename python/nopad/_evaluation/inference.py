"""Runs detectors on a dataset, and returns their detections in COCO's format."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nopad import _C
from nopad._data.labels import LabeledDataset
from nopad._evaluation.class_mapping import find_canonical_labels
from nopad._evaluation.coco_eval import Record
from nopad._images.files import read_image_hwc
from nopad._utils.distributed import DistributedContext
from nopad._utils.progress import Progress

_BATCH_PIXELS = 1 << 21
_MAX_BATCH_IMAGES = 64


@dataclass
class Predictions:
    records: list[Record] = field(default_factory=list)
    seconds: float = 0  # spent in the detector


def predict_dataset(
    detectors: Sequence[_C.Detector], dataset: LabeledDataset, world: DistributedContext
) -> list[Predictions]:
    """Return each detector's predictions from all ranks. Detectors alternate, for fair timing."""
    image_indices = range(world.rank, len(dataset.images), world.size)
    model, local_predictions = detectors[0], [Predictions() for _ in detectors]
    canonical_labels = find_canonical_labels(model)
    with Progress(len(image_indices), "evaluating") as bar:
        for batch in _make_batches(dataset, image_indices):
            files = [dataset.images[index].file for index in batch]
            pixels = [read_image_hwc(file, model.channel_count(), model.white()) for file in files]
            for detector, predictions in zip(detectors, local_predictions, strict=True):
                start = time.perf_counter()
                results = detector.detect(pixels)
                predictions.seconds += time.perf_counter() - start
                for index, detections in zip(batch, results, strict=True):
                    for detection in detections:
                        record = make_record(
                            index, canonical_labels[detection.label], detection.box
                        )
                        record |= _encode_fields(detection, model, dataset.images[index].size)
                        predictions.records.append(record)
            bar.update(len(batch))
    merged = [Predictions() for _ in detectors]
    for rank_predictions in world.gather(local_predictions):
        for total, predictions in zip(merged, rank_predictions, strict=True):
            total.records += predictions.records
            total.seconds += predictions.seconds
    return merged


def _encode_fields(detection: _C.Detection, model: _C.Detector, size: tuple[int, int]) -> Record:
    record: Record = {"score": detection.score}
    if model.has_masks():
        record["segmentation"] = {"size": size, "counts": detection.encode_mask(size)}
    if model.keypoint_count():
        record["keypoints"] = [v for point in detection.keypoints for v in (point.x, point.y, 1)]
    return record


def _make_batches(dataset: LabeledDataset, shard: range) -> Iterator[list[int]]:
    batch, free_pixels = [], _BATCH_PIXELS
    for index in shard:
        batch.append(index)
        free_pixels -= math.prod(dataset.images[index].size)
        if free_pixels <= 0 or len(batch) == _MAX_BATCH_IMAGES or index == shard[-1]:
            yield batch
            batch, free_pixels = [], _BATCH_PIXELS


def make_record(image_id: int, label: int, box: Sequence[float]) -> Record:
    """Return a COCO record. Its area is the box's even with a mask, as in pycocotools."""
    x1, y1, x2, y2 = box
    bbox = [x1, y1, x2 - x1, y2 - y1]
    return {"image_id": image_id, "category_id": label, "bbox": bbox, "area": bbox[2] * bbox[3]}
