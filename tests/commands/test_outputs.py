"""No command overwrites an input or a file of another type, and every failed write is reported."""

import json
import os
import resource
import shutil
import signal
import subprocess
from functools import partial

import pytest
import torch

from commands import NOPAD, NOPAD_DETECT, SAMPLES, data_flags, run_app, run_nopad, write_squares
from nopad import _C
from nopad._serialization.atomic_write import open_atomic

parametrize_detect_programs = pytest.mark.parametrize(
    "program", [(NOPAD_DETECT,), (*NOPAD, "detect")], ids=["C++", "Python"]
)


@pytest.fixture(params=[run_app, partial(run_nopad, "detect")], ids=["C++", "Python"])
def run_detect(request):
    return request.param


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """Change to a directory with 0.png, 1.png, labels.json, photo.jpg and a model file `model`."""
    monkeypatch.chdir(tmp_path)
    data_flags(tmp_path, write_squares(tmp_path, 2))
    shutil.copy(SAMPLES / "rocket.jpg", "photo.jpg")
    shutil.copy(_C.default_model_path(), "model")
    return tmp_path


def read_all_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def assert_fails_without_writing(directory, command, message):
    original_contents = read_all_files(directory)
    result = command()
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
    assert read_all_files(directory) == original_contents


def test_json_output_path_must_not_alias_input_file(run_detect, directory):
    os.link("0.png", "hard_link")
    (directory / "symlink").symlink_to("0.png")
    indirect_path = f"../{directory.name}/0.png"
    for output in ("0.png", "hard_link", "symlink", indirect_path, "model", "labels.json"):
        flags = ("--model", "model", "--format", "coco", "--annotations", "labels.json")
        command = partial(run_detect, *flags, "--json", output, "0.png")
        assert_fails_without_writing(directory, command, f"{output} would replace the input")


def test_outputs_reject_existing_file_of_other_type(run_detect, directory):
    torch.save({}, "weights")
    shutil.copy("photo.jpg", "jpeg_without_extension")
    shutil.copy("0.png", "png_without_extension")
    (directory / "0.txt").write_text("0 0.5 0.5 0.1 0.1")
    (directory / "data.yaml").write_text("nc: 1\nnames: [a]")
    for output, message in (
        ("photo.jpg", "contains an image"),
        ("jpeg_without_extension", "contains an image"),
        ("png_without_extension", "contains binary data"),
        ("model", "contains a model"),
        ("weights", "contains a checkpoint"),
        ("labels.json", "contains labels"),
        ("0.txt", "contains labels"),
        ("data.yaml", "contains labels"),
        (".", "is a directory"),
    ):
        assert_fails_without_writing(
            directory, partial(run_detect, "--json", output, "1.png"), f"{output} {message}"
        )
    shutil.copy("model", "1.boxes.jpg")
    assert_fails_without_writing(
        directory, partial(run_detect, "--draw", ".", "1.png"), "contains a model"
    )


def test_evaluate_json_output_path_must_differ_from_inputs(directory):
    (directory / "0.txt").write_text("0 .5 .5 .5 .5")
    (directory / "classes.txt").write_text("person")
    original_contents = read_all_files(directory)
    for output in ("0.txt", "classes.txt", "1.png", "model"):
        flags = ("--model", "model", "--images", ".", "--annotations", ".", "--json", output)
        result = run_nopad("evaluate", *flags)
        assert (result.returncode, "would replace the input" in result.stderr) == (1, True)
    assert read_all_files(directory) == original_contents


def test_evaluate_json_replaces_earlier_results_in_label_directory(directory):
    (directory / "0.txt").write_text("0 .5 .5 .5 .5")
    (directory / "classes.txt").write_text("person")
    (directory / "scores.json").write_text('{"AP": -2}')
    flags = ("--model", "model", "--images", ".", "--annotations", ".", "--json", "scores.json")
    result = run_nopad("evaluate", *flags)
    assert result.returncode == 0, result.stderr
    assert 0 <= json.loads((directory / "scores.json").read_text())["AP"] <= 1


def test_json_replaces_earlier_results_through_symlink_and_keeps_permissions(run_detect, directory):
    assert run_detect("--json", "results.json", "0.png").returncode == 0
    (directory / "results.json").chmod(0o600)
    (directory / "link").symlink_to("results.json")
    assert run_detect("--json", "link", "0.png", "1.png").returncode == 0
    assert len(json.loads((directory / "results.json").read_text())) == 2
    assert (directory / "results.json").stat().st_mode & 0o777 == 0o600


def test_draw_distinguishes_drawings_from_input_images(run_detect, directory):
    for _ in range(3):
        assert run_detect("--draw", ".", ".").stdout.count("\n") == 3
    assert len(list(directory.glob("*.boxes*"))) == 3
    shutil.copy("photo.jpg", "0.boxes.jpg")
    assert_fails_without_writing(
        directory, partial(run_detect, "--draw", ".", "."), "0.boxes.jpg would replace the input"
    )


def test_concurrent_atomic_writers_use_separate_temp_files(tmp_path):
    with open_atomic(tmp_path / "x") as write_first:
        write_first(b"the first")
        with open_atomic(tmp_path / "x") as write_second:
            write_second(b"the second, and longer")
        assert (tmp_path / "x").read_bytes() == b"the second, and longer"
    assert read_all_files(tmp_path) == {tmp_path / "x": b"the first"}


@pytest.mark.parametrize(
    "command",
    [
        (NOPAD_DETECT, "0.png", "absent.png"),
        (*NOPAD, "detect", "0.png", "absent.png"),
        (*NOPAD, "evaluate", "--images", ".", "--annotations", "people.json"),
    ],
    ids=["C++", "Python", "evaluate"],
)
def test_json_on_stdout_is_appended_without_other_text(directory, command):
    labels = (directory / "labels.json").read_text()
    (directory / "people.json").write_text(labels.replace("square", "person"))
    (directory / "log").write_text("earlier\n")
    with (directory / "log").open("a") as log:
        subprocess.run([*command, "--json", "/dev/stdout"], stdout=log, check=False)
    first_line, _, appended_text = (directory / "log").read_text().partition("\n")
    assert (first_line, len(json.loads(appended_text)) > 1) == ("earlier", True)


def test_detect_writes_json_to_pipe(directory):
    read_fd, write_fd = os.pipe()
    assert run_nopad("detect", "--json", f"/dev/fd/{write_fd}", "0.png").returncode == 0
    os.close(write_fd)
    with os.fdopen(read_fd) as pipe:
        assert json.load(pipe)[0]["file"] == "0.png"


def test_json_write_failure_prints_one_line_error(run_detect, directory):
    result = run_detect("--json", "/dev/full", "0.png")
    assert result.returncode == 1
    assert result.stderr.partition(": ")[2] == "/dev/full: No space left on device\n"


@parametrize_detect_programs
def test_broken_stdout_prints_one_line_error(program, directory):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    result = subprocess.run(
        [*program, "0.png"], stdout=write_fd, stderr=subprocess.PIPE, check=False
    )
    os.close(write_fd)
    assert result.returncode == 1
    assert result.stderr.partition(b": ")[2] == b"standard output: Broken pipe\n"


def test_partial_json_write_keeps_existing_file(directory):
    (directory / "results.json").write_text("[]")
    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (50, 50))
    command = [NOPAD_DETECT, "--json", "results.json", "0.png", "1.png"]
    run_with_size_limit = partial(
        subprocess.run, command, preexec_fn=limit_file_size, capture_output=True, text=True
    )
    assert_fails_without_writing(directory, run_with_size_limit, "results.json: File too large")


@parametrize_detect_programs
def test_sigterm_leaves_valid_partial_json_and_prints_its_path(program, directory):
    command = [*program, "--json", "results.json", *["photo.jpg"] * 500]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        message = process.communicate()[1].decode()
    (partial_path,) = directory.glob("results.json*")
    assert process.returncode == 128 + signal.SIGTERM
    assert message.endswith(f"{partial_path}\n")
    assert 0 < len(json.loads(partial_path.read_text())) < 500
