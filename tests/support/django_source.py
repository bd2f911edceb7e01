"""A real repository with a real bug: Django 4.1 and its ticket 33902, downloaded once and cached."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.cache import cached

TEST_FILE = "tests/constraints/tests.py"
FIXED_FILES = ("django/db/models/constraints.py", "django/db/models/expressions.py")
TEST_COMMAND = (
    "PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=.:vendor python3 tests/runtests.py --parallel 1 "
    "constraints.tests.UniqueConstraintTests.test_validate_expression_str"
)
"""Run in the source's root. It needs no network and no installed package."""
VENDORED = ("asgiref==3.5.2", "sqlparse==0.4.4")


@dataclass(frozen=True)
class DjangoSource:
    root: Path
    """Django 4.1 with the failing test, in a directory named `django`. Shared: copy it before changing it."""
    fixed: dict[str, str]
    """The text of each of `FIXED_FILES` in 4.1.1."""


def django_source():
    cache = cached("django-33902", _assemble)
    fixed = {name: (cache / "fixed" / name).read_text(encoding="utf-8") for name in FIXED_FILES}
    return DjangoSource(cache / "django", fixed)


def _assemble(scratch):
    result = scratch / "result"
    result.mkdir()
    broken, mended = _unpack("4.1", scratch), _unpack("4.1.1", scratch)
    root = broken.rename(result / "django")
    shutil.copy(mended / TEST_FILE, root / TEST_FILE)
    for name in FIXED_FILES:
        (result / "fixed" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(mended / name, result / "fixed" / name)
    _pip("install", "--no-compile", "--target", root / "vendor", *VENDORED)
    shutil.rmtree(root / "vendor" / "bin", ignore_errors=True)
    return result


def _unpack(version, scratch):
    target = scratch / version
    _pip("download", "--no-binary", "django", "--dest", target, f"django=={version}")
    (archive,) = target.glob("*.tar.gz")
    subprocess.run(["tar", "--no-same-owner", "-xzf", archive, "-C", target], check=True)
    return target / f"Django-{version}"


def _pip(command, *arguments):
    options = ("--quiet", "--disable-pip-version-check", "--no-deps")
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)
