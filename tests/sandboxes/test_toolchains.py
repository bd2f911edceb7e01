"""What a local sandbox sees of the worker's home."""

import shutil

from platformdirs import user_cache_path

from tests.sandboxes.harness import on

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
