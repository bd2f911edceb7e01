"""A real PostgreSQL on loopback, with its default settings, for the peers that keep their state in one."""

import os
import subprocess
import uuid
from pathlib import Path

from outlast.core import programs
from tests.support.servers import HOST, Server

USER = "bench"


class Postgres(Server):
    version = programs.PACKAGES["postgres"][1]

    def new_database(self) -> str:
        name = f"bench_{uuid.uuid4().hex[:12]}"
        self.query(f"create database {name}")
        return name

    def url(self, database: str, port: int) -> str:
        return f"postgresql://{USER}@{HOST}:{port}/{database}?sslmode=disable"

    def query(self, statement: str, database: str = "postgres") -> str:
        command = [_program("psql"), "-XAtc", statement, self.url(database, self.port)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    def kill(self) -> None:
        if self.process:
            subprocess.run([*_not_root(), _program("pg_ctl"), "stop", "-sm", "immediate", "-D", self._data])
        super().kill()

    @property
    def _data(self) -> Path:
        return self.directory / "data"

    def _command(self) -> list[str | Path]:
        initdb = [_program("initdb"), "--no-sync", "--auth=trust", "-E", "UTF8", "-U", USER, self._data]
        subprocess.run([*_not_root(), *initdb], env={}, stdout=subprocess.DEVNULL, check=True)
        return [
            *_not_root(),
            _program("postgres"),
            "-D",
            self._data,
            "-h",
            HOST,
            "-p",
            str(self.port),
            "-k",
            "",
        ]

    def _environment(self) -> dict[str, str]:
        return {}

    def _ready(self) -> bool:
        return "ready to accept connections" in self.log.read_text()


def _program(name: str) -> Path:
    return programs.find("postgres", pinned=True).with_name(name)


def _not_root() -> list[str | Path]:
    """PostgreSQL refuses to run as root. In a user namespace it is another user, with the same files."""
    if os.geteuid():
        return []
    return [programs.find("bwrap"), "--unshare-user", "--uid", "65534", "--dev-bind", "/", "/"]
