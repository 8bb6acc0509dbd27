"""A pytest plugin that resumes an interrupted run by deselecting the tests that passed."""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--passed", type=Path, help="file that records passed tests, to skip them")


def pytest_configure(config):
    config.pluginmanager.register(ResumePlugin(config))


class ResumePlugin:
    """Failed tests run again, so that the summary of the last run lists every failure."""

    def __init__(self, config):
        self.path, self.is_worker = config.getoption("--passed"), hasattr(config, "workerinput")
        # xdist workers get the list from the controller, so that all collect the same tests.
        if self.is_worker:
            self.previously_passed = config.workerinput["passed"]
        elif self.path.exists():
            self.previously_passed = self.path.read_text().splitlines()
        else:
            self.previously_passed = []
        self.not_passed = set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        node.workerinput["passed"] = self.previously_passed

    def pytest_collection_modifyitems(self, items):
        passed = set(self.previously_passed)
        items[:] = [item for item in items if item.nodeid not in passed]

    def pytest_runtest_logreport(self, report):
        if not report.passed:
            self.not_passed.add(report.nodeid)
        elif (
            report.when == "teardown"
            and not self.is_worker
            and report.nodeid not in self.not_passed
        ):
            with self.path.open("a") as file:
                print(report.nodeid, file=file)

    def pytest_sessionfinish(self, session, exitstatus):
        if self.previously_passed and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK

    def pytest_terminal_summary(self, terminalreporter):
        if self.previously_passed:
            terminalreporter.write_line(f"{len(self.previously_passed)} passed in earlier runs")
