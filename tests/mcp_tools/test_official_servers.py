"""The official git and filesystem servers in a task. The test installs them, apart from Outlast's own SDK."""

import os
import subprocess
import sys

import pytest

from outlast import Agent, MCPServer, Model
from outlast.agents.tools.mcp.content import MAX_TEXT_CHARACTERS
from outlast.testing import call

pytestmark = pytest.mark.acceptance

GIT_SERVER = "mcp-server-git==2026.10.19"
FILESYSTEM_SERVER = "@modelcontextprotocol/server-filesystem@2026.8.31"


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


async def test_an_agent_edits_a_file_and_commits_it(deployment, tmp_path):
    python, node, repo = tmp_path / "python", tmp_path / "node", tmp_path / "repo"
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", python, GIT_SERVER)
    run("npm", "install", "--prefix", node, "--ignore-scripts", "--no-audit", "--no-fund", FILESYSTEM_SERVER)
    run("git", "init", "--quiet", repo)
    (repo / "notes.txt").write_text("The first draft.\n")
    (repo / "shot.png").write_bytes(b"\x89PNG\r\n\x1a\n" + os.urandom(480_000))
    (repo / "long.txt").write_text("A line.\n" * 200_000)
    notes, here = str(repo / "notes.txt"), {"repo_path": str(repo)}
    model = deployment.script(
        [
            call("read_text_file", path=notes)
            + call("read_media_file", path=str(repo / "shot.png"))
            + call("read_text_file", path=str(repo / "long.txt"))
            + call("read_media_file", path=str(repo / "long.txt")),
            call("edit_file", path=notes, edits=[{"oldText": "first", "newText": "last"}]),
            call("git_add", files=["notes.txt"], **here),
            call("git_commit", message="Finish the notes", **here),
            call("git_log", max_count="many", **here),
            "Done.",
        ]
    )
    git = MCPServer(
        [sys.executable, "-S", "-m", "mcp_server_git", "-r", repo], env={"PYTHONPATH": str(python)}
    )
    files = MCPServer([node / "node_modules/.bin/mcp-server-filesystem", repo])
    await deployment.serve(
        Agent("editor", tools=[git, files], sandbox_tools=False, model=Model(api="messages"))
    )

    assert (await deployment.client.run("Finish the notes.")).result == "Done."

    text, image, long, blob, *_, invalid = model.requests[-1].results
    assert text == "The first draft.\n"
    assert len(image) < 200 and len(model.requests[-1].images) == 1
    assert "characters left out" in long and len(long) < MAX_TEXT_CHARACTERS + 100
    assert "is left out" in blob and len(blob) < 500
    assert invalid.startswith("Invalid arguments for git_log: max_count")
    assert run("git", "-C", repo, "show", "HEAD:notes.txt") == "The last draft.\n"
