"""Reads labels in COCO's JSON format."""

import json
from collections.abc import Iterator, Sequence

from nopad import _C
from nopad._data.labels.types import Annotation, Id, JsonObject, LabeledImage
from nopad._data.labels.validator import DatasetValidator
from nopad._data.labels.values import parse_bool, parse_number, parse_numbers

_SECTION_KEYS = ("images", "annotations", "categories")
_FIELD_KEYS = ("id", "name", "file_name", "image_id", "category_id", "bbox")


def read_coco(validator: DatasetValidator) -> None:
    source = validator.dataset.source
    try:
        document = json.loads(source.read_bytes(), object_pairs_hook=_build_json_object)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source}: not valid JSON: {error}") from error
    categories = _index_by_id(validator, document, "categories", "name")
    for record in categories.values():
        validator.dataset.categories[record["id"]] = str(record["name"])
        _read_keypoint_names(validator, record)
    images = _read_images(validator, _index_by_id(validator, document, "images", "file_name"))
    records = _iterate_records(
        validator, document, "annotations", "image_id", "category_id", "bbox"
    )
    for index, record in records:
        name = f"annotation {record.get('id', f'at position {index}')}"
        image_key = _normalize_id(record["image_id"])
        if image_key not in images:
            validator.error("an unknown image_id", f"{name}: {record['image_id']!r}")
        elif image := images[image_key]:
            _read_annotation(validator, record, name, image, categories)
    if _has_xyxy_boxes(validator.dataset.images):
        validator.error("a dataset whose boxes are corners, not x, y, width, height", source.name)


def _build_json_object(pairs: list[tuple[str, object]]) -> JsonObject:
    """Return `dict(pairs)`, but reject a COCO key that occurs twice with different values."""
    record = dict(pairs)
    if len(record) < len(pairs):
        for key, value in pairs:
            if key in _SECTION_KEYS + _FIELD_KEYS and record[key] != value:
                raise ValueError(f'the key "{key}" occurs twice')
    return record


def _has_xyxy_boxes(images: Sequence[LabeledImage]) -> bool:
    """Return whether every bbox is valid as xyxy, and several exceed their image as xywh."""
    outside_count = 0
    for image in images:
        height, width = image.size
        for x1, y1, x2, y2 in (annotation.box for annotation in image.annotations):
            # If the bbox was xyxy, its parsed width and height are its right and bottom edges.
            if not (x1 < x2 - x1 <= width + 1 and y1 < y2 - y1 <= height + 1):
                return False
            outside_count += x2 > 1.1 * width or y2 > 1.1 * height
    return outside_count > 1


def _normalize_id(id: object) -> str:
    """Return the same key for the ids 7, 7.0 and "7"."""
    return _C.normalize_coco_id(ascii(id))


def _read_images(
    validator: DatasetValidator, records: dict[str, JsonObject]
) -> dict[str, LabeledImage | None]:
    names = [str(record["file_name"]) for record in records.values()]
    images = validator.add_images(validator.find_images(names))
    for record, image in zip(records.values(), images, strict=True):
        if image:
            validator.check_listed_size(image, record.get("width"), record.get("height"))
    return dict(zip(records, images, strict=True))


def _read_annotation(
    validator: DatasetValidator,
    record: JsonObject,
    name: str,
    image: LabeledImage,
    categories: dict[str, JsonObject],
) -> None:
    context, bbox = f'{name} (image "{image.file.name}")', parse_numbers(record["bbox"])
    category = categories.get(_normalize_id(record["category_id"]))
    if category is None:
        validator.error("an unknown category_id", f"{context}: {record['category_id']!r}")
    elif bbox is None or len(bbox) != 4:
        validator.error("a bbox that is not four finite numbers", f"{context}: {record['bbox']}")
    else:
        x, y, width, height = bbox
        box, attributes = (x, y, x + width, y + height), record.get("attributes")
        # Apply CVAT's rotation attribute. With a segmentation, the bbox already includes it.
        if isinstance(attributes, dict) and not record.get("segmentation"):
            box = validator.apply_rotation(box, attributes.get("rotation"), context)
        annotation = Annotation(
            name,
            category["id"],
            box,
            is_crowd=parse_bool(record.get("iscrowd")),
            area=parse_number(record.get("area")),
            mask=record.get("segmentation"),
            keypoints=record.get("keypoints"),
        )
        validator.add_annotation(image, annotation)


def _read_keypoint_names(validator: DatasetValidator, category: JsonObject) -> None:
    dataset, keypoints = validator.dataset, category.get("keypoints")
    if not isinstance(keypoints, list) or not keypoints:
        return
    names = list(map(str, keypoints))
    if dataset.keypoint_count in (0, len(names)):
        dataset.keypoint_names.append(names)
    if dataset.keypoint_count:
        return
    dataset.keypoint_count = len(names)
    skeleton = category.get("skeleton")
    edges = [parse_numbers(edge) or [] for edge in skeleton] if isinstance(skeleton, list) else []
    if all(len(edge) == 2 for edge in edges):
        # COCO's keypoint indices are 1-based, but some tools write 0-based indices.
        base = 0 if any(0 in edge for edge in edges) else 1
        dataset.skeleton = [[int(index) - base for index in edge] for edge in edges]
    if any(not 0 <= index < len(names) for edge in dataset.skeleton for index in edge):
        validator.error("a skeleton that joins unknown keypoints", f"category {category['id']}")


def _iterate_records(
    validator: DatasetValidator, document: object, section: str, *keys: str
) -> Iterator[tuple[int, JsonObject]]:
    """Yield the index and the record of each entry in `section` that has all of `keys`."""
    records = document.get(section) if isinstance(document, dict) else None
    if not isinstance(records, list):
        source = validator.dataset.source
        hint = "; export it as COCO" if isinstance(document, list) else ""
        raise ValueError(f'{source}: not in COCO format: the list "{section}" is missing{hint}')
    for index, record in enumerate(records):
        missing = [key for key in keys if not isinstance(record, dict) or key not in record]
        if missing:
            validator.error(f'an entry without "{missing[0]}"', f"{section}[{index}]")
        else:
            yield index, record


def _index_by_id(
    validator: DatasetValidator, document: object, section: str, key: str
) -> dict[str, JsonObject]:
    """Map each id in `section` to its record. Records with the same id must agree on `key`."""
    records: dict[str, JsonObject] = {}
    for index, record in _iterate_records(validator, document, section, "id", key):
        id, id_key = record["id"], _normalize_id(record["id"])
        if isinstance(id, float) and id.is_integer():
            id = record["id"] = int(id)
        if not isinstance(id, Id) or records.setdefault(id_key, record)[key] != record[key]:
            validator.error("a repeated or malformed id", f"{section}[{index}]: {id!r}")
    return records
