"""Programs that follow the manual of an earlier release work with this one."""

import re
import subprocess
import sys

import pytest

from outlast.agents.app import App
from tests.compatibility import releases
from tests.examples.conftest import run  # noqa: F401

INTERFACE = releases.ROOT / "tests/compatibility/interface.py"


@pytest.fixture(params=["first_release", "last_release"])
def earlier(request):
    return request.getfixturevalue(request.param)


def manual(release):
    return "\n".join(page.read_text() for page in [release / "README.md", *release.glob("docs/**/*.md")])


@pytest.mark.acceptance
def test_no_name_parameter_command_option_route_or_field_is_gone(earlier):
    old, new = (
        set(
            subprocess.check_output(
                [sys.executable, "-P", INTERFACE], env=releases.environment(release), text=True
            ).splitlines()
        )
        for release in (earlier, releases.ROOT)
    )

    assert "outlast apply" in new and "outlast.Client.fork(say=)" in old
    # That route still takes them. It passes its query on, and so does not declare it.
    assert old - new <= {"post /api/task/ticket?path", "post /api/task/ticket?step"}


def test_no_setting_is_gone(earlier):
    """Another test holds this release's manual to the code."""
    old, new = (set(re.findall(r"OUTLAST_\w+", manual(each))) for each in (earlier, releases.ROOT))

    assert "OUTLAST_STORE" in old and old <= new


def test_the_manuals_apps_load(earlier, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    blocks = re.findall(r"(?s)```python\n(.*?)```", manual(earlier))
    apps = [block for block in blocks if re.search(r"^\w+ = Agent\(", block, re.MULTILINE)]
    assert len(apps) > 10

    for number, source in enumerate(apps):
        (path := tmp_path / f"old_manual_{number}.py").write_text(source)
        assert App.load(str(path)).agents


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("example", "made"),
    [
        ("bug_fixer", "predictions.jsonl"),
        ("coder_and_runner", "coder-output/*/primes.txt"),
        ("launch_desk", "launch-desk/*/output/banner.svg"),
    ],
)
def test_the_examples_run(first_release, run, tmp_path, example, made):  # noqa: F811
    run(first_release / "examples" / example / "main.py", "--scripted")

    [file] = tmp_path.glob(made)
    assert file.read_text()
