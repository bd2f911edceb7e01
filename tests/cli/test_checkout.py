"""A directory's `outlast.toml`, and the hosts that are allowed for it."""

import json
import subprocess

import pytest

from outlast.agents.allowed_hosts import AllowedHosts
from outlast.agents.app import App
from outlast.agents.protection import Protection
from outlast.cli import checkout
from outlast.cli.checkout import Defaults
from outlast.core.errors import OutlastError
from outlast.temporal import embedded
from outlast.testing import call
from tests.cli.support import AtTerminal, outlast, read_json, refusal
from tests.cli.test_embedded import script as script
from tests.support.web_server import WebServer

SETTINGS = '# Café\nprepare = "make deps"\nverify = "make test"\nprotect = ["tests/**"]\n'


def defaults(tmp_path, content, name="shop"):
    (tmp_path / name).mkdir(exist_ok=True)
    (tmp_path / name / "outlast.toml").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return Defaults.read({name: tmp_path / name})


@pytest.mark.parametrize("saved", [SETTINGS, "\ufeff" + SETTINGS, SETTINGS.replace("\n", "\r\n")])
def test_its_settings_start_from_its_directory(tmp_path, saved):
    assert defaults(tmp_path, saved) == Defaults(
        ("cd shop && make deps",), "cd shop && make test", ("shop/tests/**",)
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *((f'{key} = ["on"]', f"not '{key}'") for key in ("network", "hosts_of", "image", "secrets")),
        ("[outlast]\nverify = 'x'", "not 'outlast'"),
        ("verify = make test", "line 1"),
        ("verify = true", "verify"),
        ("verify = 'make\u00a0test'", "plain space"),
        ("protect = ['../other']", "no glob"),
        ("protect = ['']", "no glob"),
        (SETTINGS.encode("utf-16"), "UTF-8"),
        ("#" * 30_000, "over 20,000 bytes"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_anything_else_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(OutlastError, match=r"outlast\.toml") as refused:
        defaults(tmp_path, content)
    assert cause in str(refused.value)


@pytest.mark.parametrize(
    ("verify", "passes"),
    [
        ('"test -e outlast.toml"', True),
        ('"false; test -e outlast.toml"', True),
        ('"true & test -e outlast.toml"', True),
        ('["test -e outlast.toml # first", "test -e outlast.toml"]', True),
        ('["false", "true"]', False),
        ('["true # first", "false"]', False),
    ],
)
def test_every_check_runs_in_the_directory(tmp_path, verify, passes):
    def run():
        return subprocess.run(["sh", "-c", command], cwd=tmp_path, capture_output=True).returncode == 0

    command = defaults(tmp_path, f"verify = {verify}", "-my $shop").verify
    assert run() == passes
    (tmp_path / "-my $shop").rename(tmp_path / "moved")
    (tmp_path / "outlast.toml").touch()
    assert not run()


@pytest.mark.parametrize("name", ["shop", "[a] b*", "#1", "!x"])
def test_globs_match_what_they_would_in_the_directorys_gitignore(tmp_path, name):
    globs = ["*.lock", "/Makefile", "tests/", "docs/*.md", "!docs/news.md"]
    paths = ["a.lock", "x/a.lock", "Makefile", "x/Makefile", "x/tests/t.py", "docs/a.md", "docs/news.md", "b"]
    protect = defaults(tmp_path, f"protect = {json.dumps(globs)}", name).protect
    (tmp_path / name / ".gitignore").write_text("\n".join(globs))
    subprocess.run(["git", "init", "-q"], cwd=tmp_path / name, check=True)
    ignored = subprocess.run(
        ["git", "check-ignore", *paths], cwd=tmp_path / name, capture_output=True, text=True
    )

    protection = Protection(None, [App.load(json.dumps({"protect": protect})).agent(None).protect])
    assert [path for path in paths if protection.covers(f"{name}/{path}")] == ignored.stdout.split()
    assert not protection.covers("other/a.lock")


def test_the_repository_of_the_homes_dotfiles_is_no_checkout(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder in (".git", "notes", "shop/.git", "shop/src"):
        (tmp_path / folder).mkdir(parents=True)
    assert checkout.root(tmp_path / "shop" / "src") == tmp_path / "shop"
    assert checkout.root(tmp_path / "notes") is None


async def test_hosts_are_listed_and_withdrawn(home, tmp_path, monkeypatch):
    shop, other = tmp_path / "shop", tmp_path / "other"
    (shop / ".git").mkdir(parents=True)
    AllowedHosts(home).allow(shop, ["b.example", "a.example"])
    AllowedHosts(home).allow(other, ["a.example"])
    source = json.dumps({"network": ["c.example"], "hosts_of": str(shop)})
    assert App.load(source).agent(None).sandbox_config.network == ("c.example", "a.example", "b.example")

    monkeypatch.chdir(shop / ".git")
    assert "z.example is not allowed" in await refusal("hosts", "--withdraw", "z.example")
    await outlast("hosts", "--withdraw", "A.example")
    assert await read_json("hosts") == {str(shop): ["b.example"], str(other): ["a.example"]}
    assert (await outlast("hosts", other)).stdout.split() == ["DIRECTORY", "HOST", str(other), "a.example"]
    assert App.load(source).agent(None).sandbox_config.network == ("c.example", "b.example")


async def test_a_worker_of_another_command_gets_verify_and_a_warning(deployment, tmp_path):
    defaults(tmp_path, 'verify = "cat outlast.toml"\nprotect = "tests/**"')
    deployment.script(["Done."])
    await deployment.serve()
    result = await outlast("run", "Go", "--file", tmp_path / "shop")
    assert "verify: cd shop && cat outlast.toml" in result.stderr
    assert "outlast.toml's protect will not be used" in result.stderr
    assert "verify" not in (await outlast("run", "Go", "--file", tmp_path / "shop", "--verify", "")).stderr


@pytest.mark.acceptance
async def test_a_host_is_asked_for_once_and_then_serves_prepare(script, home, tmp_path):
    shop = tmp_path / "shop"
    with WebServer(tmp_path, address="index.localhost") as index:
        host = index.host
        ask = call("request_network", hosts=[host.upper()], reason="Install")
        defaults(tmp_path, "")
        (shop / ".gitignore").write_text("deps\n")
        (shop / "test.py").write_text("strict\n")
        script([ask, "Done."])
        with AtTerminal("run", "Install", "--file", "shop", cwd=tmp_path) as terminal:
            await terminal.shows("always for this directory? [a]")
            terminal.type("a")
            assert await terminal.exit_code() == 0
        assert await read_json("hosts") == {str(shop): [host]}
        assert sorted(path.name for path in shop.iterdir()) == [".gitignore", "outlast.toml", "test.py"]

        defaults(
            tmp_path,
            f'prepare = "mkdir deps && curl -sS -o deps/got http://{host}/"\n'
            'verify = "test -e deps/got && grep strict test.py"\nprotect = "test.py"',
        )
        script([ask, call("shell", command="echo loose > shop/test.py"), "Done."])
        result = await outlast("run", "Fix", "--file", shop, "--id", "second")
        assert result.stdout == "Done.\n"
        assert "Always allowed for this directory." in result.stderr and "was undone" in result.stderr

    await outlast("hosts", shop, "--withdraw", host)
    defaults(tmp_path, "")
    script([ask, "Done."])
    with AtTerminal("run", "Install", "--file", ".", cwd=shop) as terminal:
        await terminal.shows("Approve? [y/n]")
        terminal.type("n")
        assert await terminal.exit_code() == 0
    assert embedded.running(home) is None
