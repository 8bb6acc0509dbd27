"""Implements --against, which scores one inference precision against another's detections."""

from nopad._data.labels import Annotation, Id, LabeledDataset
from nopad._detector import Detector
from nopad._evaluation.inference import predict_dataset
from nopad._evaluation.metrics import Evaluation, evaluate_predictions
from nopad._utils.distributed import DistributedContext

# Only confident detections become ground truth, since rounding errors reorder the others.
_MIN_SCORE = 0.5


def evaluate_against(
    detector: Detector, reference: Detector, dataset: LabeledDataset, world: DistributedContext
) -> Evaluation:
    """Add the detections of `reference` to `dataset`, and evaluate `detector` on rank 0."""
    detectors = (reference, detector)
    for model in detectors:
        model(dataset.images[0].file)  # warm-up
    cpp_detectors = [model.native.for_measuring_ap() for model in detectors]
    predictions = predict_dataset(cpp_detectors, dataset, world)
    # A box with no area has an IoU of 0 with itself.
    expected, detections = ([box for box in run.records if box["area"] > 0] for run in predictions)
    ground_truth = [record for record in expected if record["score"] >= _MIN_SCORE]
    if not ground_truth:
        raise ValueError(
            f"{dataset.source}: the model detects nothing with a score >= {_MIN_SCORE}"
        )
    if not world.is_main_process:
        return Evaluation(dataset)
    for target in ground_truth:
        x, y, width, height = target["bbox"]
        box, mask = (x, y, x + width, y + height), target.get("segmentation")
        label, points = target["category_id"], target.get("keypoints")
        annotation = Annotation("a detection", label, box, mask=mask, keypoints=points)
        dataset.images[target["image_id"]].annotations.append(annotation)
    labels = [record["category_id"] for record in (*ground_truth, *detections)]
    label_by_id: dict[Id, int] = {label: label for label in labels}
    dataset.categories = {id: detector.class_names[label] for id, label in label_by_id.items()}
    dataset.keypoint_count = detector.native.keypoint_count()
    evaluation = evaluate_predictions(detector.native, dataset, label_by_id, detections)
    for model, result in zip(detectors, predictions, strict=True):
        precision = model.settings["precision"]
        evaluation.milliseconds[precision] = 1e3 * result.seconds / len(dataset.images)
    return evaluation
