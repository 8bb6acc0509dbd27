"""Helpers that run the command-line programs, and write a small COCO dataset for them."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import skimage
from PIL import Image, ImageDraw

from nopad._cli.main import main
from nopad._models.targets import MASK_WINDOWS
from nopad._training import masks

SAMPLES = Path(skimage.data_dir)  # scikit-image's sample photos
NOPAD_DETECT = Path(sys.executable).with_name("nopad-detect")  # the C++ executable
NOPAD = (sys.executable, "-m", "nopad")


def run_nopad(*arguments):
    """Run the Python command `nopad` in this process, and capture its output."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr):
        status = main([str(argument) for argument in arguments])
    return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


def run_app(*arguments):
    """Run the C++ executable `nopad-detect`, and capture its output."""
    return subprocess.run(
        [NOPAD_DETECT, *map(str, arguments)],
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )


def run_ranks(*arguments):
    """Run `arguments` in two processes under torchrun, on loopback."""
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    return subprocess.run(
        [sys.executable, *launcher, "--nproc-per-node", "2", *map(str, arguments)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
        timeout=600,
    )


def write_squares(directory, count=4):
    """Write `count` images with a red square each, and return their COCO document."""
    category = {"id": 7, "name": "square", "keypoints": ["left", "right"], "skeleton": [[1, 2]]}
    document = {"images": [], "annotations": [], "categories": [category]}
    for index in range(count):
        width, height, left = 120 + index % 4 * 9, 40, 10 + index % 4 * 11
        pixels = Image.new("RGB", (width, height), "white")
        ImageDraw.Draw(pixels).rectangle((left, 8, left + 23, 31), fill="red")
        pixels.save(directory / f"{index}.png")
        image = {"id": index, "file_name": f"{index}.png", "width": width, "height": height}
        annotation = {"id": index, "image_id": index, "category_id": 7, "bbox": [left, 8, 24, 24]}
        right = left + 24
        annotation["segmentation"] = [[left, 8, right, 8, right, 32, left, 32]]
        annotation["keypoints"] = [left + 4, 12, 2, right - 4, 12, 2]
        document["images"].append(image)
        document["annotations"].append(annotation)
    return document


def expand_masks(target, size):
    """Paste the cropped masks of `target` into full masks of `size` (height, width)."""
    return masks.expand_masks(target["masks"], target[MASK_WINDOWS], size)


def data_flags(directory, document, encoding="utf-8"):
    """Write the COCO `document` to labels.json, and return the flags that select the dataset."""
    (directory / "labels.json").write_text(json.dumps(document), encoding)
    return "--images", directory, "--annotations", directory / "labels.json"
