"""Writes one small dataset in each label format."""

import json

from commands import write_squares
from nopad._data.labels import read_labels

# The result of `read_targets`: for each image, a list of (class name, xyxy box).
EXPECTED = [[("café", [10 + 11 * index, 8, 34 + 11 * index, 32])] for index in range(4)]


def format_voc(image, annotation):
    """Return VOC XML with a wrong <filename> and a <part>, which the reader must ignore."""
    x, y, width, height = annotation["bbox"]
    corners = {"xmin": x + 1, "ymin": y + 1, "xmax": x + width, "ymax": y + height}
    return f"""<annotation>
  <filename>stale name.jpg</filename>
  <size><width>{image["width"]}</width><height>{image["height"]}</height></size>
  <object>
    <part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>
    <name>café</name>
    <bndbox>{"".join(f"<{key}>{value}</{key}>" for key, value in corners.items())}</bndbox>
  </object>
</annotation>
"""


def format_yolo(image, annotation):
    x, y, width, height = annotation["bbox"]
    extents = [image["width"], image["height"]] * 2
    pairs = zip((x + width / 2, y + height / 2, width, height), extents, strict=True)
    return "1 " + " ".join(f"{value / extent:.6f}" for value, extent in pairs) + "\n\n"


class DatasetDirectory:
    def __init__(self, root):
        self.images, self.labels = root / "images", root / "labels"
        self.images.mkdir()
        self.labels.mkdir()
        self.document = write_squares(self.images)
        self.document["categories"][0]["name"] = "café"

    def write(self, format, encoding="utf-8", newline="\n", upper=False):
        """Write the label files, with uppercase names if `upper`. Set `source` to their path."""
        pairs = list(zip(self.document["images"], self.document["annotations"], strict=False))
        if format == "coco":
            name_to_text = {"all.json": json.dumps(self.document, indent=1, ensure_ascii=False)}
        elif format == "voc":
            name_to_text = {f"{index}.xml": format_voc(*pair) for index, pair in enumerate(pairs)}
        else:
            name_to_text = {f"{index}.txt": format_yolo(*pair) for index, pair in enumerate(pairs)}
            (self.labels / "classes.txt").write_text("other\ncafé\n", encoding, newline=newline)
        for name, text in name_to_text.items():
            file = self.labels / (name.upper() if upper else name)
            file.write_text(text, encoding, newline=newline)
        self.source = file if format == "coco" else self.labels
        return self

    def read(self, options=None):
        return read_labels(self.source, self.images, options)

    def read_targets(self):
        labels = self.read()
        return [
            [(labels.categories[item.category], list(item.box)) for item in image.annotations]
            for image in labels.images
        ]
