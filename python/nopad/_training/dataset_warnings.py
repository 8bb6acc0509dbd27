"""Formats the dataset statistics and warnings that are printed before training."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from nopad._data.class_names import normalize_class_name
from nopad._data.duplicates import find_identical_files
from nopad._data.labels import LabeledDataset, LabeledImage
from nopad._models.model import Model
from nopad._training.config import TrainConfig
from nopad._training.dataset import TrainingSet
from nopad._training.detection_limit import ObjectCount
from nopad._training.options import TrainOptions

SMALL_DATASET_SIZE, POOR_AP = 1000, 0.25  # below either value, a pretrained detector is recommended


def recommend_pretrained_model(options: TrainOptions, data: TrainingSet) -> str:
    """Recommend a pretrained model with the same outputs, and list the flags to remove."""
    conflicts = ["backbone", "freeze"]
    if data.keypoint_count:
        weights = "--arch keypointrcnn_resnet50_fpn --weights coco"
    elif data.has_masks:
        weights = "--arch maskrcnn_resnet50_fpn_v2 --weights coco"
    else:
        weights = "--weights set to the ONNX file of a YOLO, or to facebook/detr-resnet-50"
        conflicts += ["arch", "size_divisible"]
    flags = ["--" + name.replace("_", "-") for name in conflicts if getattr(options, name)]
    ending = f", and without {' and '.join(flags)}." if flags else "."
    return f"A COCO-pretrained model usually does far better: start a run with {weights}{ending}"


def format_class_counts(
    images: Sequence[LabeledImage], class_names: Sequence[str], first_label: int
) -> str:
    counts = Counter(item.category for image in images for item in image.annotations)
    printable_names = (name if name.isprintable() else repr(name) for name in class_names)
    rows = (f"{counts[label]:9}  {name}" for label, name in enumerate(printable_names, first_label))
    totals = f"{len(images)} images with {counts.total()} boxes of {len(class_names)} classes"
    return "\n".join([f"Training on {totals}:", *rows])


def describe_elongated_images(images: Sequence[LabeledImage], config: TrainConfig) -> str | None:
    """Report the elongated images whose short side `max_size` keeps under `min_size`."""
    ratios = (max(image.size) / min(image.size) for image in images)
    count = sum(ratio * max(config.min_size) > config.max_size for ratio in ratios)
    if config.tile or not count:
        return None
    return (
        f"{count} images are so elongated that they stay under --min-size: "
        f"--max-size is {config.max_size} unless you raise it."
    )


def list_dataset_warnings(
    images: Sequence[LabeledImage], validation: LabeledDataset | None, model: Model
) -> Iterator[str]:
    spellings = defaultdict(list)
    for name in (model.class_names or [])[model.first_label :]:
        spellings[normalize_class_name(name)].append(name)
    for names in spellings.values():
        if len(names) > 1:
            yield f"{names} differ only in case or spelling, and are treated as different classes."
    if not validation:
        return
    files = (image.file for image in validation.images)
    if leaks := find_identical_files(files, (image.file for image in images)):
        yield (
            f"{len(leaks)} of {len(validation.images)} validation images are also trained on, such "
            f"as {leaks[0]}, so the metrics will be optimistic."
        )


def describe_excess_objects(max_count: ObjectCount, model: Model) -> str | None:
    """Return a warning if the objects exceed the query count or --detections-per-image."""
    unit = "a tile" if model.tile else "it"
    prefix = f"{max_count.file} has {max_count.objects} objects in {unit}, but the model"
    if (queries := model.get_query_count()) and max_count.objects > queries:
        remedy = "a smaller --tile" if model.tile else "--tile"
        return (
            f"{prefix} has {queries} queries, and each detects one object: train with {remedy}, or "
            "use a model with more queries."
        )
    if max_count.objects > (limit := model.detection_limit):
        return f"{prefix} returns at most {limit}: omit --detections-per-image to raise the limit."
    return None
