"""What a local sandbox sees outside /usr, read-only: the user's toolchains, and some of /etc.

Only their own files are shown. The settings beside them, such as Cargo's credentials, are not.
"""

import logging
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from outlast.core import programs
from outlast.core.errors import OutlastError

logger = logging.getLogger(__name__)

SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
SYSTEM_SETTINGS = (
    # The system and its libraries
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "os-release", "debian_version"),
    *("localtime", "timezone", "locale.alias", "protocols", "services", "rpc", "netconfig", "shells"),
    *("mime.types", "magic", "terminfo", "inputrc", "manpath.config", "xml", "sgml"),
    # Certificates
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "pki/tls/certs", "pki/tls/cert.pem", "pki/ca-trust"),
    *("pki/java", "ca-certificates/extracted", "crypto-policies"),
    # Languages
    *("java", "java-*", "maven/m2.conf", "maven/logging", "python3*", "perl", "clang*", "dotnet", "mono"),
    *("php/*/cli/conf.d", "php/*/mods-available", "php.d", "fpc*.cfg", "octave.conf", "clojure"),
    *("R/Makeconf", "R/Renviron", "R/ldpaths", "R/repositories"),
    # Browsers, documents and images
    *("chromium.d", "chromium/master_preferences", "chromium/chromium.conf", "firefox-esr", "fonts"),
    *("groff", "texmf", "ghostscript", "papersize", "libreoffice", "ImageMagick-*", "matplotlibrc"),
    *("vim", "gdb", "X11/rgb.txt", "postgresql-common/createcluster.conf", "postgresql-common/user_clusters"),
)
"""What programs in /usr need of /etc. Much else there, such as pip.conf or gitconfig, may hold a token."""


@dataclass
class Toolchains:
    shown: list[Path] = field(default_factory=list)
    """These appear at the same paths as on the worker, since their scripts have those paths built in."""
    path: list[Path] = field(default_factory=list)
    programs: dict[str, Path] = field(default_factory=dict)
    """Programs that are shown one by one, because their directories hold much else."""
    variables: dict[str, str] = field(default_factory=dict)

    def has(self, program: str) -> bool:
        """Whether commands in a local sandbox can run it."""
        path = ":".join(map(str, (*self.path, *SYSTEM_PATH)))
        return program in self.programs or shutil.which(program, path=path) is not None


def find_toolchains() -> Toolchains:
    found = Toolchains()
    for add in (_add_pythons, _add_node, _add_rust):
        add(found)
    for name in ("uv", "uvx", "rg"):
        if found.has(name):
            continue
        program = shutil.which(name) or (_ripgrep() if name == "rg" else None)
        if program and not _is_script(Path(program)):
            found.programs[name] = Path(program)
    return found


def _add_pythons(found: Toolchains) -> None:
    pyenv = _directory("PYENV_ROOT", ".pyenv")
    uv = _directory("UV_PYTHON_INSTALL_DIR", _directory("XDG_DATA_HOME", ".local/share") / "uv/python")
    on_path = shutil.which("python3")
    in_use = [Path(sys.base_prefix), *([Path(on_path)] if on_path else [])]
    if str(pyenv / "shims") in os.get_exec_path():
        in_use += [pyenv / "versions" / version / "bin" for version in _pyenv_versions(pyenv)]
    for python in in_use:
        _add_version(found, python, pyenv / "versions")
        _add_version(found, python, uv)
    # uv chooses among all of these by the project's needs, so they are found through PATH too.
    if shutil.which("uv"):
        for python in sorted(uv.glob("*/bin/python3"), reverse=True):
            _add_version(found, python, uv)


def _pyenv_versions(pyenv: Path) -> list[str]:
    if chosen := os.environ.get("PYENV_VERSION"):
        return chosen.split(":")
    for file in (
        *(each / ".python-version" for each in (Path.cwd(), *Path.cwd().parents)),
        pyenv / "version",
    ):
        with suppress(OSError):
            return file.read_text("utf-8-sig", "replace").split()
    return []


def _add_node(found: Toolchains) -> None:
    if node := shutil.which("node"):
        _add_version(found, Path(node), _directory("NVM_DIR", ".nvm") / "versions/node")


def _add_version(found: Toolchains, inside: Path, versions: Path) -> None:
    """Show the subdirectory of `versions` that contains the path `inside`, if there is one."""
    inside, versions = inside.resolve(), versions.resolve()
    if versions not in inside.parents or not inside.exists():
        return
    version = versions / inside.relative_to(versions).parts[0]
    if version / "bin" not in found.path:
        # Leave out `etc`: npm keeps its global settings there, and they may hold a token.
        found.shown += [version / part for part in ("bin", "lib", "include") if (version / part).is_dir()]
        found.path.append(version / "bin")


def _add_rust(found: Toolchains) -> None:
    rustup, home = shutil.which("rustup"), _directory("RUSTUP_HOME", ".rustup")
    if rustup and (home / "settings.toml").exists() and (home / "toolchains").exists():
        parts = ("settings.toml", "toolchains", "update-hashes")
        found.shown += [home / part for part in parts if (home / part).exists()]
        found.variables["RUSTUP_HOME"] = str(home)
        if (commands := Path(rustup).parent) == _directory("CARGO_HOME", ".cargo") / "bin":
            found.shown.append(commands)
            found.path.append(commands)


@cache
def _ripgrep() -> Path | None:
    try:
        return programs.find("rg")
    except OutlastError as error:
        logger.warning("Local sandboxes have no `rg`: %s", error)
        return None


def _is_script(program: Path) -> bool:
    """Whether the program is a script, such as a pyenv shim, which needs the worker's home to run."""
    with open(program, "rb") as file:
        return file.read(2) == b"#!"


def _directory(variable: str, default: str | Path) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default)
