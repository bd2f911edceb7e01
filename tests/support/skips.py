"""Tests that need more than Python, git and make, and how CI makes sure that each of them runs.

Such a test is marked `@pytest.mark.needs("node")`, or its fixture calls `require("node")`. CI runs the suite
with those programs hidden, and then runs what was skipped with them, under `--no-skips`.
"""

import shutil
from pathlib import Path

import pytest

EXPECTED = (
    "a live account needs",
    "a live store needs",
    # These depend on how the machine is built, which no install changes.
    "this Python is in /usr",
    "this test needs rustup",
    "this Node comes without corepack",
    "this Docker engine does not see mounts",
)


def require(*programs):
    """Skips the test unless all of the programs are on PATH."""
    if absent := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"{' and '.join(absent)} must be on PATH")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail on a skip that is not expected")
    parser.addoption(
        "--once", type=Path, metavar="FILE", help="run only tests not in FILE, and add them to it"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*programs): skipped unless these programs are on PATH")
    if file := config.getoption("--once"):
        config.pluginmanager.register(Once(file))


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        require(*marker.args)


class Once:
    """Keeps a file of the tests that have run, so that a later run takes only the others."""

    def __init__(self, file):
        self.file = file
        self.done = set(file.read_text().splitlines()) if file.exists() else set()

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in self.done])
        items[:] = [item for item in items if item.nodeid not in self.done]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and not report.skipped:
            self.done.add(report.nodeid)

    def pytest_sessionfinish(self, session):
        if not hasattr(
            session.config, "workerinput"
        ):  # The controller of xdist hears of every worker's tests.
            self.file.write_text("".join(f"{test}\n" for test in sorted(self.done)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _checked(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _checked(collector.config, (yield))


def _checked(config, report):
    if report.skipped and config.getoption("--no-skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not any(expected in reason for expected in EXPECTED):
            report.outcome, report.longrepr = "failed", f"An unexpected skip. {reason}"
    return report
