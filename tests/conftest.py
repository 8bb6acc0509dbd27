import os
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# httpcore2 2.19 overflows on a very large timeout, so it is capped at a day.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > 86400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where operators and models run")
    parser.addoption("--side-stream", action="store_true", help="use a non-default stream")
    parser.addoption("--no-skips", action="store_true", help="count a skip as a failure")
    parser.addoption("--examples", type=int, default=60, help="examples per property test")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore SIGINT
    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        max_examples=config.getoption("--examples"),
        suppress_health_check=HealthCheck,
    )
    settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def device(request):
    # The reference implementations run on the CPU, and TF32 would not meet their tolerances.
    torch.backends.cudnn.allow_tf32 = False
    return torch.empty(0, device=request.config.getoption("--device")).device


@pytest.fixture
def set_tf32():
    """Yield a function that enables or disables TF32 in cuDNN and cuBLAS for one test."""

    def set_flags(cudnn, cublas):
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = cudnn, cublas

    yield set_flags
    set_flags(cudnn=False, cublas=False)


@pytest.fixture(autouse=True)
def _set_seed_and_stream(request, device):
    torch.manual_seed(0)
    if not request.config.getoption("--side-stream"):
        stream = nullcontext()
    else:
        torch.cuda.synchronize(device)
        stream = torch.cuda.stream(torch.cuda.Stream(device))
    with stream:
        yield


@pytest.fixture(scope="session")
def real_data():
    if "NOPAD_DATA" not in os.environ:
        pytest.skip("NOPAD_DATA is not set to the directory of real datasets")
    return Path(os.environ["NOPAD_DATA"])
