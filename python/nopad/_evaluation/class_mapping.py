"""Maps a dataset's category ids to a model's labels, which are its class indices."""

from nopad import _C
from nopad._data.class_names import fold_text, match_class_names
from nopad._data.labels import Id, LabeledDataset
from nopad._serialization.assumptions import get_coco_names

_NAMES_HINT = "give the model its class names with --class-names, or class_names in Python"


def describe_assumed_match(detector: _C.Detector, dataset: LabeledDataset) -> str | None:
    """Describe the assumption behind the mapping, or return None if it uses the model's names."""
    if _match_by_name(detector, dataset) is not None:
        return None
    if _match_by_coco_name(detector, dataset):
        return "the model has no class names, so its 80 classes are assumed to be COCO's"
    id, label = next(iter(match_classes(detector, dataset).items()))
    reason = (
        "these classes have no" if _has_only_numeric_names(dataset) else "the model has no class"
    )
    return f"{reason} names, so class {id} is the model's label {label}, and so on"


def match_classes(detector: _C.Detector, dataset: LabeledDataset) -> dict[Id, int]:
    """Map category ids to labels by name, or by id if the model has no class names."""
    named = _match_by_name(detector, dataset)
    matches = named or _match_by_coco_name(detector, dataset) or _match_by_id(detector, dataset)
    pairs = zip(dataset.categories, matches, strict=True)
    if label_by_id := {id: label for id, label in pairs if label is not None}:
        return label_by_id
    classes = detector.categories()[0 if detector.scores_label_0() else 1 :]  # skip the background
    message = f"{dataset.source} has none of the model's classes"
    if named is None:
        ids = [str(category.id) for category in classes[:20]]
        raise ValueError(f"{message}: {ids}; {_NAMES_HINT}")
    raise ValueError(f"{message}: {[category.name for category in classes[:20]]}")


def find_canonical_labels(detector: _C.Detector) -> list[int]:
    """Map each label to the first label with its name, so that they count as one class."""
    names = [category.name for category in detector.categories()]
    first_labels = _C.find_labels_by_name(names, detector, fold_text) or [None] * len(names)
    return [
        label if first is None or not label else first for label, first in enumerate(first_labels)
    ]


def _match_by_name(detector: _C.Detector, dataset: LabeledDataset) -> list[int | None] | None:
    matches = _C.find_labels_by_name(list(dataset.categories.values()), detector, fold_text)
    if (
        _has_only_numeric_names(dataset)
        and not detector.has_background()
        and not _has_match(matches)
    ):
        return None
    return matches


def _match_by_coco_name(detector: _C.Detector, dataset: LabeledDataset) -> list[int | None] | None:
    """Assume COCO's names for an 80-class YOLO model that an earlier release saved unnamed."""
    if not _is_unnamed_yolo(detector) or len(detector.categories()) != len(get_coco_names()):
        return None
    matches = match_class_names(dataset.categories.values(), get_coco_names())
    return matches if _has_match(matches) else None


def _has_match(matches: list[int | None] | None) -> bool:
    return any(label is not None for label in matches or ())


def _has_only_numeric_names(dataset: LabeledDataset) -> bool:
    """Return whether `dataset` has YOLO labels without a class list."""
    return dataset.has_zero_based_ids and all(
        str(id) == name for id, name in dataset.categories.items()
    )


def _is_unnamed_yolo(detector: _C.Detector) -> bool:
    """Return whether the class names are "0", "1", etc., as in a YOLO model without names."""
    names = [category.name for category in detector.categories()]
    return not detector.has_background() and names == list(map(str, range(len(names))))


def _match_by_id(detector: _C.Detector, dataset: LabeledDataset) -> list[int | None]:
    model_ids = [str(category.id) for category in detector.categories()]
    dataset_ids, first_label = list(map(str, dataset.categories)), int(detector.has_background())
    if model_ids == list(map(str, range(len(model_ids)))):  # the model has no category ids either
        if detector.scores_label_0() and set(dataset_ids) == set(model_ids):
            first_label = 0
        elif first_label and dataset.has_zero_based_ids and set(dataset_ids) == set(model_ids[:-1]):
            return [int(id) + 1 for id in dataset_ids]
        elif _is_unnamed_yolo(detector) and not dataset.has_zero_based_ids:
            raise ValueError(
                f"the category ids of {dataset.source} are not the model's labels, 0 to "
                f"{len(model_ids) - 1}, and the model has no class names to match them by: "
                f"{_NAMES_HINT}"
            )
        else:
            _check_id_base(dataset, first_label, len(model_ids))
    label_by_id = {id: label for label, id in enumerate(model_ids) if label >= first_label}
    return [label_by_id.get(id) for id in dataset_ids]


def _check_id_base(dataset: LabeledDataset, first_label: int, label_count: int) -> None:
    used_ids = {str(item.category) for image in dataset.images for item in image.annotations}
    if first_label:
        is_off_by_one = dataset.has_zero_based_ids or "0" in used_ids
    else:
        is_off_by_one = "0" not in map(str, dataset.categories) and str(label_count) in used_ids
    if is_off_by_one:
        raise ValueError(
            f"{dataset.source} counts its classes from {1 - first_label}, and the model has no "
            f"class names to match them by: {_NAMES_HINT}"
        )
