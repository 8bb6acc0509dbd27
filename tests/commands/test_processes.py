"""Tests memory limits and `fork`, each in a subprocess."""

import os
import resource
import subprocess
import sys
from functools import partial

import pytest
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import nopad
from commands import NOPAD, NOPAD_DETECT, SAMPLES, data_flags
from models import make_random_images, make_small_rcnn

FORK_SCRIPT = """
import os, signal, torch, nopad
torch.set_num_threads(2)
images = [torch.rand(3, 400, 500)] * 2
detector = nopad.Detector(score_threshold=0, threads=2)
expected = detector(images)
for _ in range(2):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        torch.testing.assert_close(detector(images), expected, rtol=0, atol=0)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    torch.testing.assert_close(detector(images), expected, rtol=0, atol=0)
"""


def test_detector_works_in_parent_and_child_after_fork():
    subprocess.run([sys.executable, "-c", FORK_SCRIPT], check=True)


@pytest.mark.parametrize(
    ("limit", "megabytes"), [(resource.RLIMIT_AS, 1500), (resource.RLIMIT_DATA, 600)]
)
def test_detector_runs_when_rlimit_prevents_reserving_memory_arena(limit, megabytes):
    output = subprocess.check_output(
        [NOPAD_DETECT, SAMPLES / "astronaut.png"],
        preexec_fn=partial(resource.setrlimit, limit, (megabytes << 20, megabytes << 20)),
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert b"person" in output


class RoiCounter(TorchDispatchMode):
    """Records the largest number of RoIs in one `roi_align` call."""

    max_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if str(function) == "nopad.roi_align.default":
            self.max_count = max(self.max_count, len(result))
        return result


def test_batch_pixels_bounds_roi_count_of_small_images():
    rpn_options = {
        "rpn_pre_nms_top_n_test": 500,
        "rpn_post_nms_top_n_test": 500,
        "rpn_nms_thresh": 1,
    }
    model = nopad.from_torchvision(make_small_rcnn(stages=(1,), min_size=32, **rpn_options))
    detector = nopad.Detector(model, batch_pixels=100_000)
    with RoiCounter() as counter:
        assert len(detector(make_random_images([(32, 32)] * 12))) == 12
    assert 0 < counter.max_count <= 1000


PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


@pytest.mark.parametrize(
    ("image_size", "object_count", "flags"),
    [((8660, 5774), 100, ()), ((1024, 1024), 2000, ("--min-size", "1024", "--max-size", "1024"))],
    ids=["50 MP", "2000 objects"],
)
def test_mask_training_fits_in_2_gb(tmp_path, image_size, object_count, flags):
    Image.new("RGB", image_size, "gray").save(tmp_path / "a.jpg")
    grid_spacing, annotations = image_size[1] // 50, []
    for index in range(object_count):
        x, y = index % 45 * grid_spacing, index // 45 * grid_spacing
        geometry = {"bbox": [x, y, 3 * grid_spacing, 3 * grid_spacing]}
        geometry["segmentation"] = [[x, y, x + 3 * grid_spacing, y, x, y + 3 * grid_spacing]]
        annotations.append({"image_id": 1, "category_id": 1, **geometry})
    document = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": annotations}
    data = data_flags(tmp_path, document | {"categories": [{"id": 1, "name": "x"}]})
    model_flags = ("--arch", "maskrcnn_resnet18_small", "--weights", "none", "--epochs", "1")
    command = [*NOPAD, "train", *data, *model_flags, *flags, "--output", tmp_path / "run"]
    # A child inherits its parent's peak memory, so a small process launches the command.
    output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, *command])
    assert int(output.split()[-1]) < 2e9
