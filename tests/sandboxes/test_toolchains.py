"""The machine's programs in a local sandbox, and what it sees of the worker's home."""

import shutil

import pytest
from platformdirs import user_cache_path

from outlast.core import programs
from tests.sandboxes.harness import on
from tests.support.skips import require

SHOWN = {
    "python3": ".pyenv/versions/3.99.1/bin/python3",
    "python3.98": ".local/share/uv/python/cpython-3.98.0/bin/python3.98",
    "node": ".nvm/versions/node/v99.0.0/bin/node",
    "cargo": ".cargo/bin/cargo",
    "rustup": ".cargo/bin/rustup",
}
ALSO_THERE = (
    *(".pyenv/shims/python3", ".local/share/uv/python/cpython-3.98.0/bin/python3"),
    *(".rustup/settings.toml", ".rustup/toolchains/stable/bin/rustc"),
)
PRIVATE = (
    *(
        ".ssh/id_ed25519",
        ".cargo/credentials.toml",
        ".nvm/versions/node/v99.0.0/etc/npmrc",
        ".local/bin/deploy",
    ),
    *(".pyenv/versions/3.1.0/bin/python3", ".local/share/uv/credentials/credentials.toml"),
)


@on("local")
async def test_the_workers_toolchains_are_there_read_only_and_nothing_else_is(fleet, tmp_path, monkeypatch):
    home = tmp_path / "home"
    for name in (*SHOWN.values(), *ALSO_THERE, *PRIVATE):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(f"#!/bin/sh\necho {name}\n")
        (home / name).chmod(0o755)
    (home / ".pyenv/version").write_text("3.99.1\n")
    shutil.copy(shutil.which("true"), home / ".local/bin/uv")
    monkeypatch.setenv("XDG_CACHE_HOME", str(user_cache_path()))
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    for name in ("PYENV_ROOT", "PYENV_VERSION", "NVM_DIR", "RUSTUP_HOME", "CARGO_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    on_path = (".pyenv/shims", ".nvm/versions/node/v99.0.0/bin", ".cargo/bin", ".local/bin")
    monkeypatch.setenv("PATH", ":".join(str(home / each) for each in on_path), prepend=":")
    box = await fleet.start()

    assert (await box.output("; ".join(SHOWN))).split() == [*SHOWN.values()]
    assert await box.output("uv && echo needle > file && rg -o need. file") == "needl"
    assert await box.output('"$RUSTUP_HOME"/toolchains/stable/bin/rustc') == ALSO_THERE[-1]
    seen = (await box.output(f"cd {home} && find * .[a-z]* -type f 2>/dev/null; true")).split()
    assert sorted(seen) == sorted([*SHOWN.values(), *ALSO_THERE[1:]])
    assert "Read-only" in (await box.run(f"touch {home}/.cargo/bin/new")).text
    assert {"uv", "rg", "cargo", "node"} <= {*fleet.provider.programs(fleet.config)}


NPM_PACKAGE = """
echo '{"name": "greet", "version": "1.0.0", "bin": "greet.js"}' > package.json
printf '#!/usr/bin/env node\\nconsole.log("hello")' > greet.js
"""
WHEEL = """
mkdir greet-1.dist-info && cd greet-1.dist-info
printf 'Metadata-Version: 2.1\\nName: greet\\nVersion: 1\\n' > METADATA
printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n' > WHEEL
printf '[console_scripts]\\ngreet = greet:main\\n' > entry_points.txt && touch RECORD && cd ..
echo 'def main(): print("hello")' > greet.py
python3 -m zipfile -c greet-1-py3-none-any.whl greet.py greet-1.dist-info
"""
CRATE = """
cargo init -q --vcs none --name greet && echo 'fn main() { println!("hello") }' > src/main.rs
"""
GO_MODULE = """
go mod init greet && printf 'package main\\nimport "fmt"\\nfunc main() { fmt.Println("hello") }' > main.go
"""
INSTALLS = {
    "npm": f"{NPM_PACKAGE} npm install -g --offline ./$(npm pack --silent)",
    "pip": f"{WHEEL} pip install --no-index *.whl",
    "uv": f"{WHEEL} uv tool install --offline ./*.whl",
    "cargo": f"{CRATE} cargo install --offline --debug --path .",
    "go": f"{GO_MODULE} go install",
}


@on("local")
@pytest.mark.acceptance
@pytest.mark.parametrize("installer", INSTALLS)
async def test_a_global_install_lands_in_the_home_and_is_on_the_path(fleet, installer, monkeypatch):
    if installer == "uv":
        monkeypatch.setenv("PATH", str(programs.find("uv").parent), prepend=":")
    if installer == "cargo" and not shutil.which("rustup"):
        pytest.skip("this test needs rustup")
    require(installer)
    box = await fleet.start()

    await box.output(f"set -e; mkdir /tmp/source; cd /tmp/source; {INSTALLS[installer]}", timeout_s=240)

    assert await box.output("rm -r /tmp/source; greet") == "hello"
    assert (await box.output("command -v greet")).startswith("/home/agent/")


@on("local")
@pytest.mark.needs("node")
async def test_corepack_puts_its_programs_in_the_home(fleet):
    if not shutil.which("corepack"):
        pytest.skip("this Node comes without corepack")
    box = await fleet.start()
    assert await box.output("corepack enable && command -v pnpm") == "/home/agent/.local/bin/pnpm"
    assert await box.output("corepack disable pnpm && ls ~/.local/bin | grep -c pnpm; true") == "0"


@on("local")
async def test_a_program_in_the_home_comes_first_but_does_not_replace_the_shell(fleet):
    box = await fleet.start()
    await box.output("cd ~/.local/bin; printf '#!/bin/sh\\necho mine' | tee bash > git; chmod +x bash git")
    assert await box.output("git; echo done") == "mine\ndone"


@on("local")
@pytest.mark.acceptance
@pytest.mark.needs("chromium")
async def test_the_machines_browser_runs(fleet):
    box = await fleet.start()
    page = "'data:text/html,<script>document.write(6*7)</script>'"
    browse = f"chromium --headless --no-sandbox --dump-dom {page} 2>/dev/null"
    assert "42</body>" in await box.output(browse, timeout_s=120)
