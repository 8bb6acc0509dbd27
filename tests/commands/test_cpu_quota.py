"""Tests that nopad respects a CPU affinity mask, which torch's thread count ignores."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from commands import data_flags, write_squares

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is only one core"),
]

PIN_TO_ONE_CORE_CODE = """
import os, sys, torch, nopad
torch.set_num_threads(2)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
"""


def run_and_capture(*command, **extra_env):
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    result = subprocess.run(
        [*map(str, command)],
        env=environment | extra_env,
        capture_output=True,
        text=True,
        check=True,
    )
    return result.stdout + result.stderr


@pytest.mark.parametrize(
    ("detector_arguments", "extra_env", "expected_thread_count"),
    [
        ("", {}, 1),
        ("threads=3", {}, 3),
        ("", {"OMP_NUM_THREADS": "2"}, 2),
        ("", {"OMP_NUM_THREADS": ""}, 1),
    ],
)
def test_detector_thread_count_follows_affinity_unless_overridden(
    detector_arguments, extra_env, expected_thread_count
):
    code = f"""{PIN_TO_ONE_CORE_CODE}
profile = nopad._C.Profile(torch.device("cpu"))
nopad.Detector({detector_arguments})(torch.zeros(3, 64, 64))
print(profile.format_table())"""
    assert f"on {expected_thread_count} threads" in run_and_capture(
        sys.executable, "-c", code, **extra_env
    )


def test_loading_and_batching_start_no_threads():
    code = f"""{PIN_TO_ONE_CORE_CODE}
import numpy
images = [torch.from_numpy(numpy.zeros((3, 500, 500), "float32"))] * 2
initial_threads = os.listdir("/proc/self/task")
nopad.Detector()(images), nopad.Network(sys.argv[1])(images)
print("new threads:", len(os.listdir("/proc/self/task")) - len(initial_threads))"""
    network_path = Path(__file__).parents[1] / "fixtures/version_3_network.safetensors"
    assert "new threads: 0" in run_and_capture(sys.executable, "-c", code, network_path)


def test_train_limits_threads_and_restores_torch_count(tmp_path):
    _, images, _, labels = data_flags(tmp_path, write_squares(tmp_path, 2))
    code = f"""{PIN_TO_ONE_CORE_CODE}
_, images, labels, run = sys.argv
nopad.train(images=images, annotations=labels, output=run, weights="none", epochs=1, min_size=48)
print("torch has", torch.get_num_threads())"""
    output = run_and_capture(sys.executable, "-c", code, images, labels, tmp_path / "run")
    assert "threads: 1" in output
    assert "torch has 2" in output
