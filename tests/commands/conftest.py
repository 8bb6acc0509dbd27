import json
from functools import partial

import pytest

from commands import run_app, run_nopad


@pytest.fixture(params=[run_app, partial(run_nopad, "detect")], ids=["C++", "Python"])
def detect(request, tmp_path):
    """Run the C++ or Python detect command. The result's `entries` is its parsed JSON output."""

    def run_detect(*arguments):
        json_path = tmp_path / "out" / "detections.json"
        result = request.param("--json", json_path, *arguments)
        result.entries = json.loads(json_path.read_bytes()) if json_path.exists() else None
        return result

    return run_detect
