"""A real Gitea on loopback."""

import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import httpx

from outlast.core import programs
from tests.support.servers import HOST, Server
from tests.support.waiting import until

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
LFS_START_SERVER = true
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
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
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
        self.http.close()
        shutil.rmtree(self.directory, ignore_errors=True)

    def add_user(self, name):
        """Returns a token of the new user."""
        user = {"username": name, "email": f"{name}@example.com", "password": PASSWORD}
        self._post("admin/users", ADMIN, user | {"must_change_password": False})
        scopes = ["write:repository", "write:issue", "write:organization", "write:user"]
        return self._post(f"users/{name}/tokens", name, {"name": "test", "scopes": scopes})["sha1"]

    def _post(self, path, user, body):
        return self.http.post(f"/api/v1/{path}", json=body, auth=(user, PASSWORD)).raise_for_status().json()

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
            return self.http.get("/api/healthz").status_code == 200
        except httpx.TransportError:
            return False


class GiteaRepository:
    """A new `<organisation>/shop`, with the methods by which tests play people on the stand-in for GitHub."""

    forge = "gitea"

    def __init__(self, server, tokens):
        self._server, self._tokens, self.token = server, tokens, tokens["robot"]
        self.organisation = f"acme-{uuid.uuid4().hex[:6]}"
        self.url = f"{server.url}/{self.organisation}/shop"
        self.call("alice", "POST", "/orgs", username=self.organisation)
        repository = {"name": "shop", "private": True, "default_branch": "main"}
        self.call("alice", "POST", f"/orgs/{self.organisation}/repos", **repository)
        for name, permission in (("bob", "write"), ("robot", "write"), ("mallory", "read")):
            self.call("alice", "PUT", f"collaborators/{name}", permission=permission)
        self._label = self.call("alice", "POST", "labels", name="outlast", color="#888888")["id"]

    def call(self, by, method, path, /, **body):
        """A path with no slash at its start is below the repository's."""
        path = path if path.startswith("/") else f"/repos/{self.organisation}/shop/{path}"
        headers = {"Authorization": f"token {self._tokens[by]}"}
        response = self._server.http.request(method, f"/api/v1{path}", json=body or None, headers=headers)
        return response.raise_for_status().json() if response.content else response.raise_for_status()

    def git_url(self, by):
        return self.url.replace("://", f"://{by}:{self._tokens[by]}@") + ".git"

    def open_issue(self, by, title, body):
        return self.call(by, "POST", "issues", title=title, body=body)["number"]

    def label(self, by, number):
        self.call(by, "POST", f"issues/{number}/labels", labels=[self._label])

    def comment(self, by, number, body):
        self.call(by, "POST", f"issues/{number}/comments", body=body)

    def review(self, by, pull, body, path, line, remark):
        inline = [{"path": path, "new_position": line, "body": remark}]
        self.call(by, "POST", f"pulls/{pull}/reviews", event="REQUEST_CHANGES", body=body, comments=inline)

    def fail_check(self, commit, name, output):
        self.call("alice", "POST", f"statuses/{commit}", state="failure", context=name, description=output)

    def merge(self, pull):
        def merged():
            try:
                return self.call("alice", "POST", f"pulls/{pull}/merge", Do="merge")
            except httpx.HTTPStatusError as error:  # Gitea refuses while it still looks for conflicts.
                assert error.response.status_code == 405, error.response.text

        until(merged, 60, every=0.5)

    def set_state(self, number, state):
        self.call("alice", "PATCH", f"issues/{number}", state=state)

    def pulls(self):
        return self.call("alice", "GET", "issues?state=all&type=pulls")[::-1]

    def comments(self, number):
        found = self.call("alice", "GET", f"issues/{number}/comments")
        return [(each["user"]["login"], each["body"]) for each in found]
