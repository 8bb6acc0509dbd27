"""Implements `nopad.draw`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image

from nopad import _C
from nopad._images.files import draw_box_labels
from nopad._images.inputs import ImageLike, convert_to_chw

# Training targets have keypoint visibility flags, not logits. Visible keypoints get this logit.
_VISIBLE_KEYPOINT_LOGIT = 10.0


def draw(
    image: ImageLike,
    detections: Mapping[str, Any],
    class_names: Sequence[str] = (),
    *,
    score_threshold: float = _C.DEFAULT_THRESHOLD,
    skeleton: Sequence[Sequence[int]] = (),
) -> Image.Image:
    """Return a copy of `image` with the boxes, masks and keypoints of one result or one target."""
    if not isinstance(detections, Mapping):
        raise TypeError("detections must be the dict for one image, such as detector(images)[0]")
    chw = convert_to_chw(image, channels=3, name="image").detach().cpu()
    if chw.dim() != 3 or len(chw) not in (1, 3, 4):
        raise ValueError(f"image must be [1, 3 or 4, H, W], got {list(chw.shape)}")
    is_cmyk, orientation, page_count = False, 1, 1
    raw_image = _C.RawImage(chw.permute(1, 2, 0), is_cmyk, orientation, page_count)
    rgb = _C.convert_image(raw_image, 3, None).pixels.clone()  # None estimates the white level
    if "boxes" not in detections:
        raise ValueError(f"detections must have boxes, got the keys {list(detections)}")
    fields = {
        key: torch.as_tensor(detections[key]).detach().cpu()
        for key in _C.get_result_keys()
        if key in detections
    }
    scores = fields.setdefault("scores", torch.full((len(fields["boxes"]),), torch.nan))
    order = scores.argsort(descending=True, stable=True)
    keep = order[~(scores[order] < score_threshold)]  # also keeps ground truth, whose score is NaN
    fields = {key: values[keep] for key, values in fields.items()}
    if "keypoints" in fields and len(keep):
        keypoints = fields["keypoints"]
        is_visible = keypoints[..., 2:].gt(0).all(2)
        fields.setdefault("keypoints_scores", is_visible * _VISIBLE_KEYPOINT_LOGIT)
        fields["keypoints"] = F.pad(keypoints[..., :2], (0, 1))
    masks = fields.pop("masks", None)
    if "box_masks" in fields:
        masks = None
    elif masks is not None:
        masks = (masks[:, 0] if masks.dim() == 4 else masks) > 0.5
    metadata = _C.ClassMetadata(class_names, skeleton)
    box_labels = _C.draw_detections(rgb, _C.unpack_detections(fields), metadata, masks)
    return draw_box_labels(rgb, box_labels)
