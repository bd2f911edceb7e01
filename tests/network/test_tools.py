"""Package managers and git use the proxy with no set-up, and what they send counts as reading."""

import hashlib
import json
import shutil
import subprocess
import zipfile

import pytest

from outlast import Agent, Sandbox, Secret
from outlast.testing import call
from tests.support import package_indexes as indexes


def uv(server, tmp_path, monkeypatch):
    with zipfile.ZipFile(next(indexes.downloaded("uv==0.9.5").iterdir())) as wheel:
        (tmp_path / "uv").write_bytes(wheel.read("uv-0.9.5.data/scripts/uv"))
    (tmp_path / "uv").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    url = indexes.publish_wheels(server, indexes.downloaded("blinker==1.9.0").iterdir())
    install = f"uv venv --no-python-downloads && uv pip install --default-index {url} blinker"
    return f"{install} && .venv/bin/python -c 'import blinker; print(\"it works\")'"


def npm(server, tmp_path, monkeypatch):
    indexes.publish_npm_package(server, "greeting", {"index.js": "console.log('it works');"})
    login = f"--//{server.host}/:_authToken=$TOKEN"
    options = f"--no-update-notifier --fetch-retries 0 --registry {server.url}/ {login}"
    return f"npm install {options} greeting && node -r greeting -e 0"


def cargo(server, tmp_path, monkeypatch):
    if not shutil.which("rustup"):
        pytest.skip("this test needs rustup")
    manifest = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2021"\n'
    source = 'pub const TEXT: &str = "it works";'
    crate = indexes.tar_of({"hi-1.0.0/Cargo.toml": manifest.format("hi"), "hi-1.0.0/src/lib.rs": source})
    release = {
        "name": "hi",
        "vers": "1.0.0",
        "deps": [],
        "features": {},
        "cksum": hashlib.sha256(crate).hexdigest(),
    }
    (server.root / "hi.crate").write_bytes(crate)
    (server.root / "config.json").write_text(json.dumps({"dl": server.url + "/{crate}.crate"}))
    (server.root / "2").mkdir()
    (server.root / "2/hi").write_text(json.dumps(release))
    return f"""
export CARGO_REGISTRIES_OURS_INDEX=sparse+{server.url}/
cargo init -q --name app --vcs none && echo 'hi = {{ version = "1", registry = "ours" }}' >> Cargo.toml
echo 'fn main() {{ println!("{{}}", hi::TEXT) }}' > src/main.rs && cargo run -q"""


def git(server, tmp_path, monkeypatch):
    commit = "git -c user.name=A -c user.email=a@example.com commit -q --allow-empty -m 'it works'"
    subprocess.run(
        f"git init -q && {commit} && git update-server-info", shell=True, cwd=server.root, check=True
    )
    return f"git clone -q {server.url}/.git copy && git -C copy log --format=%s"


@pytest.mark.parametrize(
    "tool",
    [
        git,
        *(pytest.param(each, marks=pytest.mark.acceptance) for each in (npm, uv)),
        pytest.param(cargo, marks=pytest.mark.slow),
    ],
)
async def test_a_tool_only_reads(deployment, new_server, tmp_path, monkeypatch, tool):
    server = new_server(lambda request: b"{}" if request.method == "POST" else None, tls=True)
    deployment.setenv(TOKEN="the-token")
    deployment.script([call("shell", command=tool(server, tmp_path, monkeypatch)), "Done."])
    sandbox = Sandbox(network=[server.host], ca_certificates=[server.ca])
    await deployment.serve(Agent("coder", sandbox=sandbox, secrets=[Secret("TOKEN", hosts=[server.host])]))
    status = await deployment.client.run("Work.")

    [result] = await deployment.results(status.id)
    assert result.text.endswith("it works\n"), result
    assert not [*deployment.directory.glob("store/**/calls/*.mark")]
    if tool is npm:
        assert server.received[0].headers["Authorization"] == "Bearer the-token"
