"""Runs YOLOv5's trainer from PyPI's `yolov5`, with its network access disabled."""

import json
import os
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import torch

from nopad._data.labels import LabeledDataset


def train_yolov5(
    weights: Path,
    labels: LabeledDataset,
    directory: Path,
    size: int,
    epochs: int,
    seed: int,
    batch_size: int,
) -> tuple[float, Path]:
    """Train without validation, and return the seconds and the ONNX export of the last model."""
    os.environ |= {
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(directory),
        "YOLOV5_CONFIG_DIR": str(directory),
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",
    }
    warnings.simplefilter("ignore")
    sys.modules["yolov5.utils.roboflow"], sys.argv = mock.Mock(), sys.argv[:1]
    from yolov5 import train

    sys.path.insert(0, str(Path(train.__file__).parent))  # the pickle imports `models`
    options = train.parse_opt(True)
    vars(options).update(
        weights=str(weights),
        data=str(_write_yolo_dataset(labels, directory)),
        save_dir=str(directory / "run"),
        hyp=str(Path(train.__file__).with_name("data") / "hyps/hyp.scratch-low.yaml"),
        imgsz=size,
        epochs=epochs,
        seed=seed,
        batch_size=batch_size,
        cache="ram",
        workers=0,
        noplots=True,
    )
    stub_metrics = ((-1.0,) * 7, [0], [0], None)  # negative, so that no best.pt is saved
    with (
        mock.patch("yolov5.utils.general.check_font"),
        mock.patch.object(train, "attempt_download_from_hub", return_value=None),
        mock.patch.object(train, "attempt_download", str),
        mock.patch.object(train, "attempt_load"),  # used by the final validation
        mock.patch.object(train, "Loggers", return_value=None),
        mock.patch.object(train, "methods", return_value=[]),
        mock.patch.object(train.validate, "run", return_value=stub_metrics),
    ):
        start_time = time.perf_counter()
        train.train(options.hyp, options, torch.device("cpu"), train.Callbacks())
        seconds = time.perf_counter() - start_time
    return seconds, _export_onnx(directory / "run/weights/last.pt", size)


def _write_yolo_dataset(labels: LabeledDataset, directory: Path) -> Path:
    image_directory = directory / "images_and_labels"
    image_directory.mkdir()
    ids = list(labels.categories)
    for image in labels.images:
        (image_directory / image.file.name).symlink_to(image.file.resolve())
        height, width = image.size
        with (image_directory / image.file.name).with_suffix(".txt").open("w") as file:
            for annotation in image.annotations:
                if annotation.is_crowd:
                    continue
                x1, y1, x2, y2 = (
                    min(max(value, 0), limit) / limit
                    for value, limit in zip(annotation.box, (width, height) * 2, strict=True)
                )
                print(
                    ids.index(annotation.category),
                    (x1 + x2) / 2,
                    (y1 + y2) / 2,
                    x2 - x1,
                    y2 - y1,
                    file=file,
                )
    names = list(labels.categories.values())
    data = directory / "data.yaml"
    data.write_text(
        json.dumps(
            {
                "train": str(image_directory),
                "val": str(image_directory),
                "names": names,
                "nc": len(names),
            }
        )
    )
    return data


def _export_onnx(weights: Path, size: int) -> Path:
    import onnx

    model, file = torch.load(weights)["model"].float().fuse().eval(), weights.with_suffix(".onnx")
    model.model[-1].export, model.model[-1].inplace = True, False
    model(example := torch.zeros(1, 3, size, size))
    torch.onnx.export(model, (example,), file, dynamo=False, opset_version=17)
    exported = onnx.load(file)
    onnx.helper.set_model_props(exported, {"names": str(model.names)})
    onnx.save(exported, file)
    return file
