"""Compares examples/ray on two local workers with `nopad detect`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
from PIL import Image

from commands import SAMPLES, run_nopad

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/ray/detect_folder.py"

pytestmark = pytest.mark.cpu_only


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    image_directory = tmp_path_factory.mktemp("photos")
    (image_directory / "more").symlink_to(tmp_path_factory.mktemp("linked"))
    (image_directory / "more/loop").symlink_to(image_directory)
    (image_directory / ".hidden").mkdir()
    person_image = Image.open(SAMPLES / "astronaut.png")
    for index in range(28):
        name = f"more/{index}.JPG" if index % 2 else f"{index} é.png"
        person_image.crop((index, 0, 512 - 7 * index, 300 + 5 * index)).save(image_directory / name)
    Image.new("L", (90, 60)).save(image_directory / os.fsdecode(b"blank \xe9.png"))
    (image_directory / "cut.png").write_bytes((image_directory / "0 é.png").read_bytes()[:999])
    (image_directory / "empty.jpg").touch()
    for name in ("notes.txt", "._0.png", ".hidden/0.png"):
        (image_directory / name).write_text("no image")
    return image_directory


@pytest.fixture(scope="module")
def expected_entries(image_directory, tmp_path_factory):
    file = tmp_path_factory.mktemp("expected") / "detections.json"
    run_nopad("detect", "--recursive", "--json", file, image_directory)
    return {entry["file"]: entry for entry in json.loads(file.read_text())}


@pytest.mark.parametrize("kill_worker", [False, True], ids=["no failure", "a worker is killed"])
def test_ray_example_matches_detect_command(
    image_directory, expected_entries, tmp_path, kill_worker
):
    if kill_worker:
        (tmp_path / "kill").touch()  # tells local_ray.py to kill one worker
    command = [sys.executable, ROOT / "tests/support/local_ray.py", EXAMPLE, image_directory, "out"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr.decode(errors="replace")

    rows = pyarrow.parquet.read_table(tmp_path / "out").to_pylist()
    assert sorted(row["file"] for row in rows) == sorted(expected_entries)
    assert sum(row["error"] is not None for row in rows) == 2
    assert sum(bool(row["boxes"]) for row in rows) >= 28
    for row in rows:
        entry = expected_entries[row["file"]]
        if "error" in entry:
            assert entry["error"] in row["error"]
            continue
        json_key_by_column = {"boxes": "box", "scores": "score", "labels": "label", "names": "name"}
        for column, key in json_key_by_column.items():
            assert row[column] == [detection[key] for detection in entry["detections"]]

    # local_ray.py logs a worker id and a batch size for each batch, also for a retried one.
    worker_ids, batch_sizes = zip(
        *map(str.split, (tmp_path / "batches").read_text().splitlines()), strict=True
    )
    assert len(set(worker_ids)) >= 2
    assert max(map(int, batch_sizes)) > 1
    assert (sum(map(int, batch_sizes)) > len(rows)) == kill_worker
