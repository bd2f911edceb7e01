"""`--no-skips`: a test that is skipped for want of a program or a service fails the run."""

import pytest

EXPECTED = (
    "a live account needs",
    "a live store needs",
    # These depend on how the machine is built, which no install changes.
    "this Python is in /usr",
    "this test needs rustup",
    "this Docker engine does not see mounts",
)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail on a skip that is not expected")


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
