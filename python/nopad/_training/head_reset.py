"""Resets a trained model's predictors for new classes."""

from collections.abc import Sequence

from nopad import _C
from nopad._data.class_names import fold_text
from nopad._models.model import Model
from nopad._serialization.files import check_runnable, to_model_file


def reset_predictors(model: Model, class_names: list[str], keypoint_count: int) -> list[int | None]:
    """Reuse the weights of classes whose names match. Return each class's old label or None."""
    detector = check_runnable(to_model_file(model), "meta")
    old_labels = _find_old_labels(detector, class_names)
    model.reset_classifier(class_names, old_labels, len(detector.categories()))
    if detector.keypoint_count() not in (0, keypoint_count):
        model.reset_keypoint_predictor(keypoint_count)
    return old_labels


def _find_old_labels(detector: _C.Detector, class_names: Sequence[str]) -> list[int | None]:
    """Return, for each new label, the old label whose weights initialize it, or None."""
    first_label, label_count = int(detector.has_background()), len(detector.categories())
    labels = _C.find_labels_by_name(class_names[first_label:], detector, fold_text)
    if labels is None:  # a model without class names is assumed to have these classes
        labels = list(range(first_label, len(class_names)))
        if label_count != len(class_names):
            labels = [None] * len(labels)
    # The background keeps old label 0, unless a class has taken it.
    return [None if 0 in labels else 0, *labels] if first_label else labels
