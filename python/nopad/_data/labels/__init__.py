"""Reads datasets in the COCO, Pascal VOC and YOLO formats."""

import re
from pathlib import Path

from nopad._data.labels.coco import read_coco
from nopad._data.labels.file_search import list_files
from nopad._data.labels.lists import read_image_list
from nopad._data.labels.types import Annotation, Id, LabeledDataset, LabeledImage, ReadOptions
from nopad._data.labels.validator import DatasetValidator
from nopad._data.labels.voc import read_root_tag, read_voc
from nopad._data.labels.yolo import read_yolo_directory
from nopad._data.labels.yolo_metadata import starts_with_label_row

__all__ = ["Annotation", "Id", "LabeledDataset", "LabeledImage", "ReadOptions"]

FORMATS = "COCO JSON, a directory of Pascal VOC XML or of YOLO text, or a VOC or Darknet list"


def read_labels(
    source: Path, image_directory: Path, options: ReadOptions | None = None
) -> LabeledDataset:
    """Read and validate `source` and its images. Raise one ValueError that lists all errors."""
    validator = DatasetValidator(source, image_directory, options or ReadOptions())
    if source.is_dir():
        _read_directory(validator, source)
    elif source.suffix.lower() in (".xml", ".yaml", ".yml"):
        raise ValueError(f"{source}: give the directory that contains the label files instead")
    elif source.suffix.lower() == ".txt":
        read_image_list(validator)
    else:
        read_coco(validator)
    return validator.finish()


def read_unlabeled(image_directory: Path, options: ReadOptions) -> LabeledDataset:
    """Read and validate the images under `image_directory`, without labels."""
    validator = DatasetValidator(image_directory, image_directory, options)
    if not (files := validator.directory.files):
        raise ValueError(f"{image_directory}: the directory has no images")
    validator.add_images(files)
    return validator.finish()


def _read_directory(validator: DatasetValidator, source: Path) -> None:
    # Programs such as GDAL write unrelated XML files next to images.
    excluded, images_by_stem = validator.options.excluded, validator.directory.files_by_stem
    tags = {file: read_root_tag(file) for file in list_files(source, ".xml", excluded)}
    voc_files = [file for file, tag in tags.items() if tag in ("annotation", None)]
    other_xmls = sorted(tags.keys() - set(voc_files))
    text_files = list_files(source, ".txt", excluded)
    validator.dataset.files += [*tags, *text_files]

    def get_stem(file: Path) -> Path:
        return file.relative_to(source).with_suffix("")

    labeled_stems = set(map(get_stem, voc_files or text_files))
    for file in text_files:
        stem = get_stem(file)
        if voc_files and (
            stem in labeled_stems or (stem in images_by_stem and starts_with_label_row(file))
        ):
            raise ValueError(
                f"{source} has both VOC and YOLO labels, such as {file.name}: keep one format in a "
                "directory"
            )
    # An image with labels only in an unsupported format would be dropped or used as background.
    json_files = list_files(source, ".json", excluded)
    for file in other_xmls + json_files if voc_files else json_files:
        stem = get_stem(file)
        is_unlabeled = labeled_stems and stem in images_by_stem and stem not in labeled_stems
        if is_unlabeled and _has_unsupported_labels(file):
            validator.error("labels in another format than the rest", file)
    for file in other_xmls:
        validator.skip("an XML file that is not a VOC <annotation>", file)
    if voc_files:
        read_voc(validator, source, voc_files)
    elif text_files:
        read_yolo_directory(validator, text_files)
    else:
        detail = f", and {other_xmls[0].name} is a <{tags[other_xmls[0]]}>" if other_xmls else ""
        raise ValueError(f"{source} has no labels{detail}: expected {FORMATS}")


def _has_unsupported_labels(file: Path) -> bool:
    """Return whether `file` is XML, or per-image JSON labels of LabelMe or CreateML."""
    if file.suffix.lower() == ".xml":
        return True
    return bool(re.search(rb'"(shapes|annotations)"\s*:\s*\[\s*\{', file.read_bytes()))
