"""The inference defaults of YOLOv5, YOLOX and each release of Ultralytics."""

from dataclasses import dataclass, replace

from nopad._graph import Json
from nopad._onnx.metadata import Version

_VALIDATION_SCORE_THRESHOLD, _VALIDATION_MAX_DETECTIONS = 0.001, 300


@dataclass(frozen=True)
class FrameworkDefaults:
    nms_threshold: float
    detections_per_image: int
    validation_nms_threshold: float
    validates_multi_label: bool = True
    max_value: int = 1  # The network's input value for a white pixel.
    bgr_channel_counts: tuple[int, ...] = ()  # Inputs with these channel counts are BGR or BGRA.
    white_level: int | None = None  # The full scale of 16-bit images. 65536 means `pixel >> 8`.
    is_centered: bool = True  # Whether the letterbox pads opposite edges equally.
    rounds_sizes: bool = True  # Round resized lengths to nearest, and max_size up to the stride.
    mask_crop: str = "pixel_corner"  # The coordinates at which a mask is cropped to its box.
    ignores_border_masks: bool = False

    def make_validation_config(self) -> Json:
        return {
            "score_threshold": _VALIDATION_SCORE_THRESHOLD,
            "nms_threshold": self.validation_nms_threshold,
            "detections_per_image": _VALIDATION_MAX_DETECTIONS,
            "is_multi_label": self.validates_multi_label,
        }


# The box encoding identifies Ultralytics, YOLOv5 or YOLOX. Ultralytics decodes with OpenCV, and
# reverses the channels only if there are three, so a four-channel model receives BGRA.
_DEFAULTS = {
    "distances": FrameworkDefaults(
        nms_threshold=0.7,
        detections_per_image=300,
        validation_nms_threshold=0.7,
        bgr_channel_counts=(4,),
    ),
    "anchors": FrameworkDefaults(
        nms_threshold=0.45, detections_per_image=1000, validation_nms_threshold=0.6
    ),
    "offsets": FrameworkDefaults(
        nms_threshold=0.45,
        detections_per_image=300,
        validation_nms_threshold=0.65,
        validates_multi_label=False,
        max_value=255,
        bgr_channel_counts=(3, 4),
        is_centered=False,
        rounds_sizes=False,
    ),
}

# An entry applies to releases >= its version. The 8.4.255 changes were made after 8.4.190, and the
# 8.4.277 change after 8.4.257. The releases in between were not available to test.
_ULTRALYTICS_OVERRIDES: list[tuple[Version, Json]] = [
    ((8, 0, 0), {"mask_crop": "cell", "white_level": 1 << 16}),
    ((8, 4, 93), {"mask_crop": "pixel_corner"}),
    ((8, 4, 255), {"nms_threshold": 0.5, "detections_per_image": 1000}),
    ((8, 4, 255), {"ignores_border_masks": True}),
    ((8, 4, 277), {"mask_crop": "pixel_center"}),
]


def get_framework_defaults(encoding: str, version: Version | None) -> FrameworkDefaults:
    """Return the defaults for a box `encoding` and, if known, the Ultralytics `version`."""
    defaults = _DEFAULTS[encoding]
    if encoding == "distances" and version:
        for first_version, changes in _ULTRALYTICS_OVERRIDES:
            if version >= first_version:
                defaults = replace(defaults, **changes)
    return defaults
