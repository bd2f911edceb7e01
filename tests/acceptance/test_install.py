"""Installed outside the checkout, from a wheel and from a git URL, the demo runs."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import temporalio

from tests.cli.support import AtTerminal, processes_in

ROOT = Path(__file__).parents[2]
DEPENDENCIES = str(Path(temporalio.__file__).parents[1])
pytestmark = pytest.mark.timeout(600)


def run(*command, **options):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def pip(*arguments):
    run(sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments)


@pytest.fixture
def repository(tmp_path):
    """The work tree as a repository of its own, so that building leaves nothing in the checkout."""
    copy = tmp_path / "repository"
    for name in run("git", "ls-files", "-coz", "--exclude-standard", cwd=ROOT).stdout.split("\0"):
        if name and os.path.lexists(ROOT / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    env = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
    for command in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            *command,
            cwd=copy,
            env=env,
        )
    return copy


def install(requirement, directory, *, dependencies=False):
    """Returns the installed `outlast`. Without `dependencies`, it borrows those of this environment."""
    venv.create(directory, symlinks=True)
    python = directory / "bin" / "python"
    pip("--python", python, "install", *([] if dependencies else ["--no-deps"]), requirement)
    if not dependencies:
        [packages] = directory.glob("lib/*/site-packages")
        (packages / "dependencies.pth").write_text(DEPENDENCIES)
    location = run(python, "-c", "import outlast.workflows as w; print(w.__file__)", cwd=directory).stdout
    assert Path(location).is_relative_to(directory)
    return directory / "bin" / "outlast"


@pytest.fixture
def project(tmp_path):
    """A user's directory, with packages of their own that have the names of our top level."""
    directory = tmp_path / "project"
    (directory / "tmp").mkdir(parents=True)
    for name in ("workflows", "activities", "worker"):
        (directory / f"{name}.py").write_text("raise SystemExit('The wrong module was imported')")
    return directory


def environment(project):
    """With settings that the demo must not use: each would make it fail."""
    return os.environ | {
        "TMPDIR": str(project / "tmp"),
        "PYTHONPATH": str(project),
        "TEMPORAL_NAMESPACE": "not-there",
        "OUTLAST_STORE": "not://a-store",
        "OUTLAST_MAX_FILES": "1",
        "OPENAI_BASE_URL": "not an address",
    }


@pytest.mark.acceptance
def test_from_a_wheel(repository, project, tmp_path, home):
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
    [wheel] = tmp_path.glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == {"outlast"}
    desk = [path for path in (repository / "outlast" / "web").rglob("*") if path.is_file()]
    assert {".html", ".js", ".css"} <= {path.suffix for path in desk}
    assert {"outlast/py.typed", *(str(path.relative_to(repository)) for path in desk)} <= names

    demo = run(install(wheel, tmp_path / "venv"), "demo", cwd=project, env=environment(project))

    assert "files are exactly right" in demo.stdout
    for said in (
        "is scripted",
        "kill -9",
        "This is a new sandbox",
        "approved by the demo",
        "Published 1.0.1",
    ):
        assert said in demo.stderr
    assert processes_in(project) == []
    assert [*home.iterdir(), *(project / "tmp").iterdir()] == []


@pytest.mark.acceptance
async def test_from_a_git_url_at_a_terminal(repository, project, tmp_path):
    outlast = install(f"git+{repository.as_uri()}", tmp_path / "venv")

    with AtTerminal("demo", program=[outlast], cwd=project, env=environment(project)) as terminal:
        await terminal.shows("Approve? [y/n]")
        terminal.type("n\n")
        await terminal.shows("Why not?")
        terminal.type("Not on a Friday\n")
        await terminal.shows("so it is not published")
        await terminal.shows("files are exactly right")
        assert await terminal.exit_code() == 0


@pytest.mark.acceptance
@pytest.mark.parametrize("way", ["wheel", "editable", "sdist"])
def test_from_a_clone_without_symlinks(repository, tmp_path, way):
    clone = source = tmp_path / "clone"
    run("git", "clone", "--config", "core.symlinks=false", repository, clone)
    assert (clone / "outlast/starter.py").read_text() == "../starter.py"
    if way == "sdist":
        run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, clone)
        [source] = tmp_path.glob("*.tar.gz")
    venv.create(directory := tmp_path / "venv", symlinks=True)
    python = directory / "bin" / "python"
    pip("--python", python, "install", "--no-deps", *(["--editable"] if way == "editable" else []), source)
    [packages] = directory.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(DEPENDENCIES)

    assert "approve" in run(directory / "bin" / "outlast", "--help", cwd=directory).stdout
    where = "import outlast.worker, outlast.workflows.task as task; print(task.__file__)"
    location = run(python, "-c", where, cwd=directory).stdout
    assert Path(location).is_relative_to(clone if way == "editable" else directory)
    assert "Serve agents" in run(python, "worker.py", "--help", cwd=clone).stdout


@pytest.mark.acceptance
@pytest.mark.parametrize(
    "platform", ["x86_64-apple-darwin", "aarch64-apple-darwin", "aarch64-manylinux_2_28"]
)
def test_every_pinned_dependency_has_a_wheel_for(platform, tmp_path):
    """Without one, installing needs a compiler, and for `cryptography` Rust too."""
    pip("install", "--target", tmp_path, "uv")
    options = ["--python-platform", platform, "--only-binary", ":all:", "--constraint", "constraints.txt"]
    run(tmp_path / "bin/uv", "pip", "compile", "pyproject.toml", "--extra", "anthropic", *options, cwd=ROOT)


@pytest.mark.slow
def test_with_only_its_declared_dependencies(repository, project, tmp_path):
    outlast = install(repository, tmp_path / "venv", dependencies=True)
    assert "files are exactly right" in run(outlast, "demo", cwd=project, env=environment(project)).stdout
