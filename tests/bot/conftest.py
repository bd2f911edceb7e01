from contextlib import closing

import pytest

from tests.bot.support import Clone
from tests.support.gitea import Gitea, GiteaRepository
from tests.support.github import GitHub
from tests.support.skips import require


@pytest.fixture(scope="session")
def gitea_server():
    with Gitea() as server:
        yield server, {name: server.add_user(name) for name in ("alice", "bob", "mallory", "robot", "rita")}


@pytest.fixture
def gitea(gitea_server):
    return GiteaRepository(*gitea_server)


@pytest.fixture
def github(tmp_path):
    require("npm")
    with closing(GitHub(tmp_path / "github")) as github:
        yield github
    assert github.faults == []


@pytest.fixture(params=["gitea", "github"])
def site(request, monkeypatch, tmp_path):
    """A repository `shop` in which alice and bob may write, and mallory may only read. The bot is `robot`."""
    site = request.getfixturevalue(request.param)
    monkeypatch.setenv("FORGE_TOKEN", site.token)
    site.clone = Clone(site.git_url("bob"), tmp_path / "bob")
    site.clone.push("main", {"price.py": "PRICE = 1\n", "README.md": "A shop.\n", ".gitignore": "dist/\n"})
    return site
