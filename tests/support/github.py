"""A stand-in for GitHub Enterprise on loopback, with one repository, `acme/shop`.

Real git serves the repository. Each API request and answer is checked against GitHub's OpenAPI description,
and `faults` has those that fail. Tests play the people through its methods.
"""

import base64
import itertools
import json
import os
import re
import subprocess
import threading
import time
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from outlast.core import programs
from outlast.core.text import digest
from tests.support.github_description import Operation, description

APP_ID, BOT = 4711, "robot"
PERMISSIONS = {"alice": "admin", "bob": "write", "mallory": "read", BOT: "write"}
REPO = "/repos/{owner}/{repo}"
ROUTES = {}


def route(method, template):
    def register(function):
        ROUTES[method, template] = function
        return function

    return register


def now():
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


class GitHub:
    forge = "github"

    def __init__(self, directory):
        description()
        self.bare, self.lock, self.ids = directory / "acme/shop.git", threading.RLock(), itertools.count(1000)
        subprocess.run([programs.find("git"), "init", "-q", "--bare", "-b", "main", self.bare], check=True)
        self.issues, self.branches, self.posts, self.events = {}, {}, [], {}
        self.reviews, self.inline, self.statuses, self.runs, self.logs = {}, {}, {}, {}, {}
        self.tokens = {f"token-of-{name}": name for name in PERMISSIONS}
        self.token = f"token-of-{BOT}"
        self.requests, self.faults = [], []
        """Each API request's method, template and status, and what was wrong with any."""
        self.limit, self.used, self.resets_at = 5000, 0, time.time() + 3600
        self._key = rsa.generate_private_key(65537, 2048)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.github = self
        self.site = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.site}/acme/shop"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    @property
    def private_key(self):
        form = (serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL)
        return self._key.private_bytes(*form, serialization.NoEncryption()).decode()

    # What people do.

    def git_url(self, by):
        return self.url.replace("://", f"://{by}:token-of-{by}@") + ".git"

    def open_issue(self, by, title, body):
        with self.lock:
            number = len(self.issues) + 1
            issue = {"number": number, "title": title, "body": body, "user": {"login": by}, "labels": []}
            self.issues[number] = issue | {"state": "open", "updated_at": now()}
        return number

    def label(self, by, number):
        label = {"name": "outlast"}
        self.events.setdefault(number, []).append(
            {"event": "labeled", "actor": {"login": by}, "label": label}
        )
        self._update(number, labels=[label])

    def comment(self, by, number, body):
        post = self._post(by, body) | {"issue_url": f"{self.site}/api/v3/repos/acme/shop/issues/{number}"}
        self.posts.append((number, post))
        self._update(number)
        return post

    def review(self, by, pull, body, path, line, remark):
        review = {"id": next(self.ids), "user": {"login": by}, "body": body, "state": "CHANGES_REQUESTED"}
        place = {"path": path, "line": line, "pull_request_review_id": review["id"]}
        with self.lock:
            self.reviews.setdefault(pull, []).append(review | {"submitted_at": now()})
            self.inline.setdefault(pull, []).append(self._post(by, remark) | place)
        self._update(pull)

    def fail_check(self, commit, name, output):
        """As GitHub Actions does it: the check run says nothing, and its job has a log."""
        run = {"id": next(self.ids), "name": name, "status": "completed", "conclusion": "failure"}
        self.logs[run["id"]] = f"2027-01-02T10:00:00.1234567Z {output}\n##[error]Exit code 1.\nCleaning up\n"
        self.runs.setdefault(commit, []).append(run | {"app": {"slug": "github-actions"}})

    def merge(self, pull):
        self._update(pull, state="closed")

    def set_state(self, number, state):
        self._update(number, state=state)

    def pulls(self):
        return [self.issues[number] for number in list(self.branches)]

    def comments(self, number):
        return [(post["user"]["login"], post["body"]) for on, post in list(self.posts) if on == number]

    def _post(self, by, body):
        return {"id": next(self.ids), "user": {"login": by}, "body": body, "created_at": now()}

    def _update(self, number, **changes):
        with self.lock:
            self.issues[number] |= changes | {"updated_at": now()}

    def _pull(self, number):
        fields = {name: self.issues[number][name] for name in ("number", "state", "title", "body", "user")}
        return fields | {"head": {"ref": self.branches[number]}}

    # The API.

    def caller(self, authorization):
        scheme, _, given = authorization.partition(" ")
        if scheme == "Basic":
            return self.tokens.get(base64.b64decode(given).decode().partition(":")[2])
        with suppress(jwt.InvalidTokenError):
            return jwt.decode(given, self._key.public_key(), ["RS256"], issuer=str(APP_ID)) and "app"
        return self.tokens.get(given)

    @route("GET", "/user")
    def _user(self, by):
        assert not by.endswith("[bot]"), "An App's token has no user"
        return 200, {"login": by}

    @route("GET", "/app")
    def _app(self, by):
        return 200, {"slug": BOT}

    @route("GET", REPO + "/installation")
    def _installation(self, by):
        return 200, {"id": 7}

    @route("POST", "/app/installations/{installation_id}/access_tokens")
    def _sign_in(self, by, installation_id, repositories):
        assert (installation_id, repositories) == (7, ["shop"])
        token = f"ghs_{next(self.ids)}_of_the_app"
        self.tokens[token] = f"{BOT}[bot]"
        return 201, {"token": token}

    @route("GET", REPO)
    def _repository(self, by):
        return 200, {"default_branch": "main"}

    @route("GET", REPO + "/collaborators/{username}/permission")
    def _permission(self, by, username):
        return (200, {"permission": PERMISSIONS[username]}) if username in PERMISSIONS else (404, {})

    @route("GET", REPO + "/issues")
    def _issues(self, by, state="open", since="", labels=None):
        found = (each for each in self.issues.values() if state in ("all", each["state"]))
        return 200, [
            each
            for each in found
            if each["updated_at"] >= since and (not labels or {"name": labels} in each["labels"])
        ]

    @route("GET", REPO + "/issues/comments")
    def _all_comments(self, by, since):
        return 200, [post for _, post in self.posts if post["created_at"] >= since]

    @route("GET", REPO + "/issues/{issue_number}")
    def _issue(self, by, issue_number):
        return (200, self.issues[issue_number]) if issue_number in self.issues else (404, {})

    @route("GET", REPO + "/issues/{issue_number}/events")
    def _events(self, by, issue_number):
        return 200, self.events.get(issue_number, [])

    @route("GET", REPO + "/issues/{issue_number}/comments")
    def _comments(self, by, issue_number):
        return 200, [post for on, post in self.posts if on == issue_number]

    @route("POST", REPO + "/issues/{issue_number}/comments")
    def _add_comment(self, by, issue_number, body):
        return 201, self.comment(by, issue_number, body)

    @route("GET", REPO + "/pulls")
    def _pulls(self, by, state, head):
        return 200, [
            self._pull(number) for number, branch in self.branches.items() if head == f"acme:{branch}"
        ]

    @route("POST", REPO + "/pulls")
    def _open_pull(self, by, head, base, title, body):
        assert base == "main" and (self.bare / "refs/heads" / head).exists()
        if head in self.branches.values():
            return 422, {"message": "A pull request already exists"}
        number = self.open_issue(by, title, body)
        self.branches[number] = head
        self._update(number, pull_request={"url": f"{self.site}/api/v3/repos/acme/shop/pulls/{number}"})
        return 201, self._pull(number)

    @route("GET", REPO + "/pulls/{pull_number}")
    def _one_pull(self, by, pull_number):
        return 200, self._pull(pull_number)

    @route("GET", REPO + "/pulls/{pull_number}/reviews")
    def _reviews(self, by, pull_number):
        return 200, self.reviews.get(pull_number, [])

    @route("GET", REPO + "/pulls/{pull_number}/comments")
    def _inline(self, by, pull_number):
        return 200, self.inline.get(pull_number, [])

    @route("GET", REPO + "/commits/{ref}/status")
    def _status(self, by, ref):
        return 200, {"statuses": self.statuses.get(ref, [])}

    @route("GET", REPO + "/commits/{ref}/check-runs")
    def _check_runs(self, by, ref):
        return 200, {"check_runs": self.runs.get(ref, [])}

    @route("GET", REPO + "/actions/jobs/{job_id}/logs")
    def _log(self, by, job_id):
        return 302, f"{self.site}/logs/{job_id}"


@cache
def _pattern(template):
    template = template.replace(REPO, "/repos/acme/shop")
    return re.compile("/api/v3" + re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", template))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        github, url = self.server.github, urlsplit(self.path)
        by = github.caller(self.headers.get("Authorization", ""))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            if url.path.startswith("/logs/"):
                self._send(200, github.logs[int(url.path.removeprefix("/logs/"))].encode())
            elif not url.path.startswith("/api/"):
                self._git(github, url, by, body)
            elif not by:
                self._send(401, b'{"message": "Bad credentials"}')
            else:
                with github.lock:
                    answer = self._api(github, url, by, json.loads(body) if body else None)
                self._send(*answer)
        except ConnectionError:
            pass  # The worker was killed.
        except Exception:
            github.faults.append(f"{self.command} {self.path}: {traceback.format_exc()[-2000:]}")
            self._send(500, b"{}")

    do_POST = do_GET

    def _api(self, github, url, by, body):
        template, found = next(
            (template, found)
            for method, template in ROUTES
            if method == self.command and (found := _pattern(template).fullmatch(url.path))
        )
        assert (by == "app") == (template.startswith("/app") or template.endswith("/installation"))
        operation, query = Operation(self.command, template), dict(parse_qsl(url.query))
        operation.check_request(query, body)
        if time.time() >= github.resets_at:
            github.used, github.resets_at = 0, time.time() + 3600
        if github.used >= github.limit:
            return self._counted(github, template, 403, b'{"message": "API rate limit exceeded"}', {})

        size, page, headers = int(query.pop("per_page", 30)), int(query.pop("page", 1)), {}
        path = {k: int(v) if k.endswith(("_id", "_number")) else v for k, v in found.groupdict().items()}
        status, answer = ROUTES[self.command, template](github, by, **path, **query, **(body or {}))
        if isinstance(answer, list):
            if len(answer) > size * page:
                following = urlencode(query | {"per_page": size, "page": page + 1})
                headers["Link"] = f'<{github.site}{url.path}?{following}>; rel="next"'
            answer = answer[size * (page - 1) : size * page]
        if status == 302:
            return self._counted(github, template, 302, b"", {"Location": operation.response(302, answer)})
        headers["ETag"] = f'W/"{digest(json.dumps([answer, headers]), 16)}"'
        if self.headers.get("If-None-Match") == headers["ETag"]:
            return self._counted(github, template, 304, b"", headers)
        return self._counted(
            github, template, status, json.dumps(operation.response(status, answer)).encode(), headers
        )

    def _counted(self, github, template, status, body, headers):
        github.requests.append((self.command, template, status))
        github.used += status not in (304, 403)
        counts = {
            "limit": github.limit,
            "remaining": github.limit - github.used,
            "reset": int(github.resets_at),
        }
        return status, body, headers | {f"X-RateLimit-{name}": value for name, value in counts.items()}

    def _git(self, github, url, by, body):
        if not (by and self.headers["Authorization"].startswith("Basic ")):
            return self._send(401, b"", {"WWW-Authenticate": 'Basic realm="GitHub"'})
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(github.bare.parents[1]),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "REQUEST_METHOD": self.command,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "REMOTE_USER": by,
        }
        done = subprocess.run(
            [programs.find("git"), "http-backend"], env=variables, input=body, capture_output=True
        )
        head, _, content = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return self._send(int(headers.pop("Status", "200")[:3]), content, headers)

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
