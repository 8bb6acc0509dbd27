"""Reads Pascal VOC labels, which have an XML file for each image."""

import filecmp
import os
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from nopad._data.class_names import normalize_class_name
from nopad._data.labels.types import Annotation, LabeledImage
from nopad._data.labels.validator import DatasetValidator
from nopad._data.labels.values import parse_bool, parse_numbers

_XML_ERRORS = (ElementTree.ParseError, OSError, ValueError, LookupError)


def read_root_tag(file: Path) -> str | None:
    """Return the tag of the root element, or None if `file` does not start as XML."""
    try:
        with file.open("rb") as stream:
            return _normalize_tag(next(ElementTree.iterparse(stream, ["start"]))[1].tag)
    except _XML_ERRORS:
        return None


def _normalize_tag(tag: str) -> str:
    return tag.rpartition("}")[2].lower()


def read_voc(validator: DatasetValidator, directory: Path, files: Sequence[Path]) -> None:
    roots, image_files = {}, []
    validator.dataset.files += files
    for file in files:
        try:
            root = ElementTree.parse(file).getroot()
        except _XML_ERRORS as error:
            validator.error("a file that is not readable XML", f"{file}: {error}")
            continue
        for element in root.iter():
            element.tag = _normalize_tag(element.tag)
        if root.tag != "annotation":
            validator.error("an XML file that is not a VOC <annotation>", file)
        elif image_file := _find_image(validator, directory, file, root):
            roots[file] = root
            image_files.append(image_file)
    for (file, root), image in zip(roots.items(), validator.add_images(image_files), strict=True):
        if image:
            _read_objects(validator, file, root, image)
    if directory == validator.dataset.source:
        for file in sorted(set(validator.directory.files) - set(image_files)):
            validator.skip("an image with no XML file", file)
    validator.dataset.categories = dict(sorted(validator.dataset.categories.items()))
    # VOC has no class list, so one class name may have several spellings.
    validator.unify_class_names(normalize_class_name)


def _find_image(
    validator: DatasetValidator, directory: Path, file: Path, root: ElementTree.Element
) -> Path | None:
    file = Path(os.path.relpath(file, directory))
    # <filename> is stale if both files were renamed, so the XML file's stem is tried first.
    candidates = validator.directory.files_by_stem.get(file.with_suffix(""), [])
    name = root.findtext("filename", "").strip()
    if len(candidates) == 1:
        return candidates[0]
    if (named_image := validator.directory.path / file.parent / name).is_file():
        # If that image has different labels of its own, `file` belongs to a missing image.
        other_labels = directory / file.parent / Path(name).with_suffix(file.suffix)
        if not other_labels.is_file() or filecmp.cmp(other_labels, directory / file, shallow=False):
            return named_image
    if not candidates and Path(name).stem == file.stem:  # the directory trees may differ
        candidates = validator.directory.find_candidates(str(file.parent / name))
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        validator.error("labels that match several images", file)
    else:
        validator.bad_file("labels with no image", file)
    return None


def _read_objects(
    validator: DatasetValidator, file: Path, root: ElementTree.Element, image: LabeledImage
) -> None:
    validator.check_listed_size(image, root.findtext("size/width"), root.findtext("size/height"))
    for number, element in enumerate(root.iter("object"), 1):
        name, category = f"{file.name}, object {number}", element.findtext("name", "").strip()
        texts = [element.findtext(f"bndbox/{key}", "") for key in ("xmin", "ymin", "xmax", "ymax")]
        if (corners := parse_numbers(texts)) is None:
            validator.error("a bndbox that is not four finite numbers", f"{name}: {texts}")
        elif len(element.findall("bndbox")) > 1:
            validator.error("an object with several boxes", name)
        elif not category:
            validator.error("an object without a name", name)
        else:
            validator.dataset.categories[category] = category
            x1, y1, x2, y2 = corners
            angle = element.findtext("attributes/attribute[name='rotation']/value")
            # VOC's coordinates are 1-based and inclusive.
            box = validator.apply_rotation((max(x1 - 1, 0), max(y1 - 1, 0), x2, y2), angle, name)
            is_difficult = parse_bool(element.findtext("difficult"))
            validator.add_annotation(image, Annotation(name, category, box, is_crowd=is_difficult))
