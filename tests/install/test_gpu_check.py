"""Tests scripts/gpu-check, with stub steps that need no GPU."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/gpu-check"
SANITIZER_LOG_TEMPLATE = """========= COMPUTE-SANITIZER
========= Uninitialized __global__ memory read of size 16 bytes
=========     at void cub::CUB_300001_SM_900::detail::select::DeviceSelectSweepKernel<int>(T2)+0x4a0
=========     by thread (3,0,0) in block (0,0,0)
========= 
{}8 passed
========= ERROR SUMMARY: 1 error
"""  # noqa: W291
NOPAD_REPORT = """========= Uninitialized __global__ memory read of size 4 bytes
=========     at void nopad::<unnamed>::suppress_kernel<float, float>(cub::Any)+0x90
========= 
"""  # noqa: W291


@pytest.fixture
def script_globals(tmp_path, monkeypatch):
    monkeypatch.setenv("REPORT", str(tmp_path / "report.md"))
    monkeypatch.setenv("CHECK_DIR", str(tmp_path / "work"))
    monkeypatch.setenv("MOST_MINUTES", "0.05")  # the timeout of one run
    return runpy.run_path(SCRIPT)


def test_failed_step_does_not_stop_later_steps(script_globals, tmp_path, monkeypatch):
    script_globals["STEPS"].update(
        operators=lambda: [[sys.executable, "-c", "raise SystemExit('step error')"]],
        models=lambda: [[tmp_path / "absent"]],
        commands=lambda: [[sys.executable, "-c", "print(6 * 7)"]],
    )
    monkeypatch.setattr(sys, "argv", ["gpu-check", "test"])
    assert script_globals["main"]() == 1
    report = (tmp_path / "report.md").read_text()
    for line in (
        "operators | FAILED",
        "models | FAILED",
        "commands | passed",
        "\nstep error\n",
        "\n42\n",
    ):
        assert line in report


@pytest.mark.parametrize("nopad_report", ["", NOPAD_REPORT])
def test_initcheck_fails_on_nopad_reports_and_ignores_cub_reports(script_globals, nopad_report):
    echo_program = "import sys; print(sys.argv[1])"
    sanitizer_log = SANITIZER_LOG_TEMPLATE.format(nopad_report)
    # run_command filters the output of any command that has the argument "initcheck".
    command = [sys.executable, "-c", echo_program, sanitizer_log, "initcheck"]
    passed, log = script_globals["run_command"](command)
    assert (passed, "DeviceSelect" in log, "8 passed" in log) == (not nopad_report, False, True)


def test_run_command_times_out_and_keeps_output(script_globals, tmp_path):
    passed, log = script_globals["run_command"](["sh", "-c", "echo started; sleep 100"])
    assert (passed, log) == (False, "started\n\nTimed out after 0.05 minutes.")
    assert (tmp_path / "report.log").read_text() == "started\n"


def run_gpu_check(steps, monkeypatch):
    """Run gpu-check with a 1.5 s timeout, and return its exit status and each step's status."""
    monkeypatch.setenv("MOST_MINUTES", "0.025")
    monkeypatch.setattr(sys, "argv", ["gpu-check", *steps])
    script_globals = runpy.run_path(SCRIPT)
    script_globals["main"].__globals__["SOURCES"] = ()  # hashing the sources is too slow
    script_globals["STEPS"].update(
        {name: lambda commands=commands: commands for name, commands in steps.items()}
    )
    status, report = script_globals["main"](), script_globals["REPORT"].read_text()
    return status, [line.split(" | ")[1] for line in report.splitlines() if line[:2] == "| "][1:]


@pytest.mark.usefixtures("script_globals")
def test_gpu_check_resumes_after_timeout(tmp_path, monkeypatch):
    def make_slow_command(name):
        return ["sh", "-c", f"sleep 0.8; echo {name} >> {tmp_path}/ran"]

    steps = {
        "headline": [make_slow_command("a")],
        "operators": [make_slow_command("b")],
        "bench": [["sleep", "100"]],
    }
    assert run_gpu_check(steps, monkeypatch) == (1, ["passed", "unfinished", "not started"])
    assert run_gpu_check(steps, monkeypatch) == (1, ["passed", "passed", "unfinished"])
    assert run_gpu_check(steps, monkeypatch) == (1, ["passed", "passed", "FAILED"])
    assert (tmp_path / "ran").read_text() == "a\nb\n"


@pytest.mark.usefixtures("script_globals")
def test_failed_build_stops_later_steps(monkeypatch):
    steps = {"build": [["false"], ["true"]], "headline": [["true"]]}
    assert run_gpu_check(steps, monkeypatch) == (1, ["FAILED", "not started"])
    steps["build"] = [["true"]]
    assert run_gpu_check(steps, monkeypatch) == (0, ["passed", "passed"])


def test_resume_plugin_skips_only_passed_tests(tmp_path):
    (tmp_path / "test_sample.py").write_text(
        "import os, pathlib\n"
        "STOP = pathlib.Path('stopped')\n"
        "def test_first(): assert not STOP.exists()\n"
        "def test_fails(): assert 0\n"
        "def test_is_killed(): STOP.exists() or STOP.touch() or os._exit(9)\n"
    )
    command = [sys.executable, "-m", "pytest", "-q"]
    command += ["-p", "pytest_resume_plugin", "--passed=passed"]
    environment = {"PYTHONPATH": SCRIPT.parents[1] / "tests/support"}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for xdist_args in ([], ["-p", "xdist", "-n", "1"]):
        result = subprocess.run(
            command + xdist_args,
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            check=False,
        )
    assert b"1 passed in earlier runs" in result.stdout
    assert b"1 failed, 1 passed in" in result.stdout
