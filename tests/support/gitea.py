"""A real Gitea on loopback."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx

from outlast.core import programs
from tests.support.servers import HOST, Server

NOBODY = 65534
ADMIN, PASSWORD = "root-admin", "only-for-tests"

CONFIG = """\
RUN_MODE = prod
RUN_USER = {user}
[server]
HTTP_ADDR = {host}
HTTP_PORT = {port}
ROOT_URL = http://{host}:{port}/
OFFLINE_MODE = true
DISABLE_SSH = true
[database]
DB_TYPE = sqlite3
PATH = {directory}/gitea.db
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 20000
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2_v1
[webhook]
ALLOWED_HOST_LIST = loopback
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = false
[indexer]
ISSUE_INDEXER_TYPE = db
[log]
LEVEL = Warn
"""


class Gitea(Server):
    """It refuses to run as root, so it gets a directory and a copy of the program that `nobody` can reach."""

    def __init__(self):
        super().__init__(tempfile.mkdtemp(prefix="outlast-gitea-"))
        self.url, self._is_root = f"http://{HOST}:{self.port}", os.getuid() == 0
        self._program = shutil.copy(programs.find("gitea"), self.directory / "gitea")
        user = "nobody" if self._is_root else Path.home().owner()
        config = CONFIG.format(user=user, host=HOST, port=self.port, directory=self.directory)
        (self.directory / "app.ini").write_text(config)
        for path in (self.directory, self.directory / "app.ini") if self._is_root else ():
            os.chown(path, NOBODY, NOBODY)
        self._run("migrate")
        account = ("--username", ADMIN, "--password", PASSWORD, "--email", "admin@example.com")
        self._run("admin", "user", "create", "--admin", "--must-change-password=false", *account)

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def add_user(self, name):
        """Returns a token of the new user."""
        user = {"username": name, "email": f"{name}@example.com", "password": PASSWORD}
        self._post("admin/users", ADMIN, user | {"must_change_password": False})
        scopes = ["write:repository", "write:issue", "write:organization", "write:user"]
        return self._post(f"users/{name}/tokens", name, {"name": "test", "scopes": scopes})["sha1"]

    def _post(self, path, user, body):
        url = f"{self.url}/api/v1/{path}"
        response = httpx.post(url, json=body, auth=(user, PASSWORD), trust_env=False, timeout=60)
        return response.raise_for_status().json()

    def _run(self, *arguments):
        done = subprocess.run(
            self._gitea(*arguments), env=self._environment(), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def _gitea(self, *arguments):
        as_nobody = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        places = ["--work-path", self.directory, "--config", self.directory / "app.ini"]
        return [*(as_nobody if self._is_root else []), self._program, *places, *arguments]

    def _command(self):
        return self._gitea("web")

    def _environment(self):
        return {"HOME": str(self.directory), "PATH": os.environ["PATH"]}

    def _ready(self):
        try:
            return httpx.get(f"{self.url}/api/healthz", trust_env=False).status_code == 200
        except httpx.TransportError:
            return False
