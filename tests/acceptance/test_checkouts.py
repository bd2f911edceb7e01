"""The README's line on a developer's checkout: the agent asks for the index, installs, fixes and commits."""

import asyncio
import json
import re
import subprocess
import threading
from dataclasses import dataclass

import pytest

from outlast.testing import call
from tests.cli.support import AtTerminal, outlast
from tests.support import docker
from tests.support import package_indexes as indexes
from tests.support.waiting import until_async
from tests.support.web_server import WebServer

KEY = "sk-live-0123456789abcdefKEY"


@dataclass
class Project:
    install: str
    test: str
    path: str
    right_line: str
    wrong_line: str
    environment: str
    """The ignored directory that has the dependencies, for the developer's machine."""


def flask(repo, index):
    indexes.unpack_flask(repo)
    url = indexes.publish_wheels(index, indexes.downloaded(*indexes.FOR_FLASKS_TESTS).iterdir())
    right = '    return bool(val and val.lower() not in {"0", "false", "no"})\n'
    return Project(
        install=f"python3 -m venv .venv && .venv/bin/pip install --retries 0 -i {url} -e . pytest",
        test=".venv/bin/pytest -q tests/test_helpers.py",
        path="src/flask/helpers.py",
        right_line=right,
        wrong_line=right.replace(".lower()", ""),
        environment=".venv",
    )


def node(repo, index):
    indexes.publish_npm_package(index, "two-digits", {"index.js": "module.exports = n => `0${n}`.slice(-2);"})
    manifest = {"name": "clock", "scripts": {"test": "node --test"}, "dependencies": {"two-digits": "^1.0.0"}}
    right = "module.exports = s => `${pad(Math.floor(s / 60))}:${pad(s % 60)}`;\n"
    write(
        repo,
        {
            "package.json": json.dumps(manifest),
            ".npmrc": f"registry={index.url}/\npackage-lock=false\nfetch-retries=0\nupdate-notifier=false\n",
            "clock.js": f"const pad = require('two-digits');\n{right}",
            "clock.test.js": "require('node:assert').equal(require('./clock')(110), '01:50');\n",
        },
    )
    return Project(
        "npm install", "npm test", "clock.js", right, right.replace("floor", "round"), "node_modules"
    )


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def git(repo, *arguments):
    identity = ["-c", "user.name=Developer", "-c", "user.email=developer@example.com"]
    return subprocess.check_output(["git", "-C", repo, *identity, *arguments], text=True)


def check_out(repo, project):
    """Returns the source with its bug fixed."""
    fixed = (repo / project.path).read_text()
    assert fixed.count(project.right_line) == 1
    files = {
        project.path: fixed.replace(project.right_line, project.wrong_line),
        ".gitignore": f".env\n{project.environment}/\n__pycache__/\n",
        ".env": f"API_KEY={KEY}\n",
        "AGENTS.md": f"Install with `{project.install}`.\nTest with `{project.test}`.\nCommit your fix.\n",
        f"{project.environment}/bin/pip": "#!/opt/gone/bin/python\n",
    }
    write(repo, files)
    git(repo, "init", "-q", "-b", "main")
    git(repo, "add", ".")
    git(repo, "commit", "-qm", "Start")
    return fixed


def developer(project):
    """It knows the commands only from AGENTS.md, and the host only from the refusal."""

    def follow(verb):
        def turn(request):
            told = "\n".join([request.instructions, *request.user_texts])
            return call("shell", command=re.search(f"{verb} with `(.*?)`", told)[1], workdir="repo")

        return turn

    def ask(request):
        hosts = re.findall(r"(?m)^- (\S+): it is not listed", request.last_result)
        return call("request_network", hosts=hosts, reason="To install the dependencies.")

    patch = f"*** Update File: repo/{project.path}\n@@\n-{project.wrong_line}+{project.right_line}"
    return [
        call("shell", command="ls -A; cat .env; git status --short", workdir="repo"),
        *(follow("Install"), ask, follow("Install"), follow("Test")),
        call("apply_patch", patch=f"*** Begin Patch\n{patch}*** End Patch\n"),
        follow("Test"),
        call("shell", command="git commit -qam 'Fix the failing test'", workdir="repo"),
        "Fixed.",
    ]


@pytest.mark.acceptance
@pytest.mark.timeout(400)
@pytest.mark.parametrize("provider", ["local", "docker"])
@pytest.mark.parametrize("make", [flask, node])
async def test_fix_the_failing_test(deployment, tmp_path, make, provider):
    installing, worker_is_dead = threading.Event(), threading.Event()

    def stall_the_download(request):
        if request.path.endswith((".whl", ".tgz")):
            installing.set()
            worker_is_dead.wait(120)
        return b"{}" if request.method == "POST" else None  # npm's audit finds nothing.

    index = deployment.cleanup.enter_context(
        WebServer(tmp_path / "index", tls=True, respond=stall_the_download)
    )
    repo = tmp_path / "repo"
    project = await asyncio.to_thread(make, repo, index)
    fixed = check_out(repo, project)
    model = deployment.script(developer(project))
    deployment.configure(sandbox=provider)
    if provider == "docker":
        deployment.configure(docker_image=await asyncio.to_thread(docker.image_with_tools))
    worker = await deployment.spawn(SSL_CERT_FILE=str(index.ca))

    with AtTerminal("run", "Fix the failing test", "--file", "./repo", cwd=tmp_path) as terminal:
        await terminal.shows("Approve? [y/n]")
        terminal.type("y")
        await until_async(lambda: installing.is_set() or "Fixed." in terminal.text, 120)
        worker.kill()
        worker_is_dead.set()
        await deployment.spawn(SSL_CERT_FILE=str(index.ca))
        assert await terminal.exit_code() == 0
    task = re.search(r"outlast apply (\S+)", terminal.text)[1]

    listing, refused, _, installed, failing, patched, passing, committed = await deployment.results(task)
    assert project.environment not in listing.text and ".env: No such file" in listing.text
    errors = [result.is_error for result in (refused, installed, failing, patched, passing, committed)]
    assert errors == [True, False, True, False, False, False]
    downloads = [each.path for each in index.received if each.path.endswith((".whl", ".tgz"))]
    assert len(downloads) == len(set(downloads)), "the install was joined, and did not run again"
    assert not list(deployment.directory.glob("store/**/calls/*.mark"))[1:], "only the grant is marked"

    await outlast("apply", task, "--branch", "fix")
    assert git(repo, "log", "--format=%s", "main..fix") == "Fix the failing test\n"
    assert git(repo, "diff", "--name-only", "main", "fix") == f"{project.path}\n"
    assert git(repo, "show", f"fix:{project.path}") == fixed
    assert git(repo, "status", "--short", "--branch") == "## main\n"

    await outlast("files", task, tmp_path / "stored")
    for path in (*(tmp_path / "stored").rglob("*"), *(deployment.directory / "store").rglob("*")):
        assert path.is_symlink() or path.is_dir() or KEY.encode() not in path.read_bytes(), path
    assert KEY not in repr(
        [*(request.body for request in model.requests), *await deployment.client.log(task)]
    )
