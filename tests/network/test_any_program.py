"""Programs reach a listed host with no settings, whether or not they know of proxies."""

import asyncio
import io
import json
import os
import shlex
import shutil
import socket
import subprocess
import tarfile
import time
import zipfile
from contextlib import suppress

import pytest

from outlast import Agent, Sandbox, Secret, request_network
from outlast.core import programs
from outlast.engine.in_flight import InFlightCalls
from outlast.testing import call
from tests.manifests.servers import GitHost, serving
from tests.support import docker
from tests.support import package_indexes as indexes
from tests.support.servers import HOST, Server
from tests.support.waiting import until_async

pytestmark = pytest.mark.timeout(600)

YARN = "@yarnpkg/cli-dist@4.19.0"
NO_PROXY_VARIABLES = "unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY"
COORDINATES = "<groupId>com.example</groupId><artifactId>{}</artifactId><version>1.0</version>"
POM = "<project><modelVersion>4.0.0</modelVersion>{}<packaging>pom</packaging></project>"


async def run(deployment, commands, **agent):
    """What the model is told of each command."""
    deployment.script([*(call("shell", command=each, timeout_s=300) for each in commands), "Done."])
    await deployment.serve(Agent("coder", **agent))
    status = await deployment.client.run("Work.")
    return ["\n".join([result.text, *result.notices]) for result in await deployment.results(status.id)]


def python(code):
    return f"python3 -c {shlex.quote(code)}"


def connect(host, port):
    """Prints the server's first line, or the error."""
    return python(
        "import socket\n"
        f"try: server = socket.create_connection(({host!r}, {port}))\n"
        "except OSError as error: print(type(error).__name__)\n"
        f"else: server.sendall(b'GET / HTTP/1.0\\r\\nHost: {host}\\r\\n\\r\\n'); "
        "print(server.recv(12).decode())"
    )


async def test_a_listed_name_leads_to_its_host_and_any_other_is_refused_by_name(
    deployment, provider, new_server
):
    named, local, unlisted = (new_server(address=each) for each in ("api.localhost", "localhost", HOST))
    own_server = python("import socket; own = socket.create_server(('', 8123)); own.accept()")
    listed, refused, closed, waited = await run(
        deployment,
        [
            f"{connect('api.localhost', named.server_port)}; {connect(HOST, local.server_port)}",
            "; ".join(map(connect, ("git.example.com", "203.0.113.1", "api.localhost"), (22, 443, 81))),
            f"curl -s {unlisted.url}",
            f"curl -s {HOST}:8123; {own_server} & until : 2>/dev/null </dev/tcp/{HOST}/8123; do :; done 2>&-",
        ],
        sandbox=Sandbox(network=[named.host, local.host]),
    )

    assert listed.startswith("HTTP/1.1 200\n" * 2)
    assert refused.startswith("ConnectionRefusedError\n" * 3)
    for host in ("git.example.com:22", "203.0.113.1", "api.localhost:81"):
        assert f"- {host}: it is not listed" in refused
    assert f"- {unlisted.host}: it is not listed" in closed and unlisted.received == []
    assert "refused" not in waited, "the command only waited for its own server"


async def test_a_sandbox_with_no_hosts_yet_names_what_a_program_wanted(deployment, provider):
    [told] = await run(deployment, [connect("git.example.com", 22)], tools=[request_network])
    assert "- git.example.com:22: it is not listed" in told and "request_network" in told


async def test_a_server_of_the_sandbox_never_answers_for_a_listed_name(deployment):
    code = "import socket; own = socket.create_server(('', 8123)); socket.gethostbyname('db.test')"
    [told] = await run(deployment, [python(code)], sandbox=Sandbox(network=["db.test:8123"]))
    assert "gaierror" in told and "- db.test:8123: a server in the sandbox has that port" in told


async def test_a_server_of_the_sandbox_answers_only_for_the_sandbox(deployment, provider):
    code = """import socket
own = socket.create_server(('', 8123))
for host in ('api.test', '203.0.113.1', 'no-such.invalid', 'localhost', '127.0.0.9', socket.gethostname()):
    try: socket.create_connection((host, 8123)); print('connected')
    except OSError as error: print(type(error).__name__)"""
    [told] = await run(deployment, [python(code)], tools=[request_network])
    assert told.startswith("ConnectionRefusedError\n" * 2 + "gaierror\n" + "connected\n" * 3)
    assert "- api.test:8123: it is not listed" in told and "- 203.0.113.1:8123: it is not listed" in told


@pytest.mark.needs("curl")
async def test_curl_reaches_each_listed_name_below_localhost(deployment, new_server):
    port = new_server(lambda request: request.headers["Host"].encode(), address="localhost").server_port
    [told] = await run(
        deployment,
        [f"for name in a b c; do curl -sf $name.localhost:{port}; echo; done"],
        sandbox=Sandbox(network=[f"a.localhost:{port}", f"b.localhost:{port}"]),
    )
    assert told.startswith(f"a.localhost:{port}\nb.localhost:{port}\n\n")
    assert f"- c.localhost:{port}: it is not listed" in told


@pytest.mark.needs("curl")
async def test_hang_ups_pass_both_ways(deployment, provider, rig):
    closed = []

    def serve(connection):
        path = connection.recv(1000).split()[1]
        if path == b"/silent":
            closed.append(connection.recv(1))
        elif path == b"/slow":
            time.sleep(0.3)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        else:
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\nhalf")

    host = rig.raw_server(serve)
    deployment.setenv(TOKEN="the-token")
    finished_sending = python(
        f"import socket; s = socket.create_connection(('127.0.0.2', {host.partition(':')[2]}));"
        "s.sendall(b'GET /slow HTTP/1.1\\r\\nHost: 127.0.0.2\\r\\n\\r\\n');"
        "s.shutdown(socket.SHUT_WR); print(s.recv(12))"
    )
    [told] = await run(
        deployment,
        # The request with a time limit is not the first, which is held until its step has begun.
        [f"curl -s0 -o /dev/null {host}; echo $?; curl -s -m 1 {host}/silent; {finished_sending}"],
        sandbox=Sandbox(network=[host]),
        secrets=[Secret("TOKEN", hosts=[host])],
    )
    await until_async(lambda: closed)
    assert told.startswith("56\nb'HTTP/1.1 200'\n") and closed == [b""]


async def test_bytes_that_await_no_answer_outlast_a_stall(deployment, provider, rig, monkeypatch):
    received, claim = [], InFlightCalls.claim

    async def stalled(*arguments):
        await asyncio.sleep(1.5)
        return await claim(*arguments)

    monkeypatch.setattr(InFlightCalls, "claim", stalled)
    host = rig.raw_server(lambda connection: received.append(connection.recv(100)))
    send = f"echo orders 1 > /dev/tcp/{host.replace(':', '/')}; sleep 2; echo sent"
    [told] = await run(deployment, [send], sandbox=Sandbox(network=[host]))
    assert told.startswith("sent\n") and "held back" not in told
    await until_async(lambda: received)
    assert received == [b"orders 1\n"]


class Sshd(Server):
    """Lets the user `git` in with `key`. It runs as that user, in a namespace, so it needs no account."""

    def _command(self):
        self.key, passwd = self.directory / "key", self.directory / "passwd"
        keygen = [shutil.which("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", self.key]
        subprocess.run(keygen, check=True)
        passwd.write_text(f"git:x:1000:1000::{self.directory}:/bin/sh\n")
        as_git = ["--unshare-user", "--uid", "1000", "--gid", "1000", "--die-with-parent"]
        files = ["--dev-bind", "/", "/", "--ro-bind", passwd, "/etc/passwd"]
        options = [f"ListenAddress={HOST}:{self.port}", f"AuthorizedKeysFile={self.key}.pub"]
        options += ["StrictModes=no", "PidFile=none", "PerSourcePenalties=no"]
        sshd = [programs.find("sshd", pinned=True), "-De", "-f", "/dev/null", "-h", self.key]
        return [programs.find("bwrap"), *as_git, *files, *sshd, *(f"-o{each}" for each in options)]

    def _environment(self):
        return {"PATH": os.environ["PATH"]}

    def _ready(self):
        with suppress(OSError), socket.create_connection((HOST, self.port)):
            return True
        return False


def unpacked(server, name, directory):
    """A command that copies a program into the sandbox's /tmp."""
    with tarfile.open(server.root / f"{name}.tar", "w") as tar:
        tar.add(directory, name)
    return f"curl -sS {server.url}/{name}.tar | tar -xC /tmp"


def publish(server, path, content):
    (server.root / path).parent.mkdir(parents=True, exist_ok=True)
    (server.root / path).write_bytes(content if isinstance(content, bytes) else content.encode())


def zip_of(files):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        for path, text in files.items():
            writer.writestr(path, text)
    return archive.getvalue()


def maven(server, tmp_path):
    """Maven reads the project's parent with no plugin, so it asks no other repository."""
    publish(server, "com/example/parent/1.0/parent-1.0.pom", POM.format(COORDINATES.format("parent")))
    repository = (
        f"<repositories><repository><id>central</id><url>{server.url}</url></repository></repositories>"
    )
    pom = POM.format(
        f"<parent>{COORDINATES.format('parent')}</parent><artifactId>app</artifactId>{repository}"
    )
    return f"echo '{pom}' > pom.xml && mvn -B validate && echo it works"


def gradle(server, tmp_path):
    publish(server, "com/example/hi/1.0/hi-1.0.jar", "it works")
    build = f"""
repositories {{ maven {{ url = "{server.url}"; metadataSources {{ artifact() }} }} }}
configurations {{ wanted }}
dependencies {{ wanted "com.example:hi:1.0" }}
println configurations.wanted.singleFile.text"""
    fetch = unpacked(server, "gradle", programs.find("gradle", pinned=True).resolve().parents[1])
    options = "-q --no-daemon --no-watch-fs -g /tmp/gradle/home tasks"
    return f"{fetch} && echo '{build}' > build.gradle && /tmp/gradle/bin/gradle {options} | head -1"


def yarn(server, tmp_path):
    indexes.publish_npm_package(server, "greeting", {"index.js": "console.log('it works');"})
    subprocess.run(["npm", "pack", "--silent", YARN], cwd=tmp_path, check=True, capture_output=True)
    shutil.copy(next(tmp_path.glob("yarnpkg-*.tgz")), server.root / "yarn.tgz")
    settings = f"npmRegistryServer: {server.url}\nenableTelemetry: false\nnpmMinimalAgeGate: 0"
    return f"""curl -sS {server.url}/yarn.tgz | tar -xzC /tmp && yarn="node /tmp/package/bin/yarn.js"
echo '{{}}' > package.json && echo '{settings}' > .yarnrc.yml
$yarn add greeting && $yarn node -r greeting -e 0"""


def node(server, tmp_path):
    publish(server, "text", "it works")
    return f"node -e 'fetch(\"{server.url}/text\").then(answer => answer.text()).then(console.log)'"


def go(server, tmp_path):
    module = "module example.com/hi\n"
    publish(server, "example.com/hi/@v/v1.0.0.info", json.dumps({"Version": "v1.0.0"}))
    publish(server, "example.com/hi/@v/v1.0.0.mod", module)
    files = {"example.com/hi@v1.0.0/go.mod": module, "example.com/hi@v1.0.0/text": "it works\n"}
    publish(server, "example.com/hi/@v/v1.0.0.zip", zip_of(files))
    download = f"GOPROXY={server.url} GOSUMDB=off GOFLAGS=-modcacherw go mod download example.com/hi@v1.0.0"
    return f"{download} && cat ~/go/pkg/mod/example.com/hi@v1.0.0/text"


def uv(server, tmp_path):
    url = indexes.publish_wheels(server, indexes.downloaded("blinker==1.9.0").iterdir())
    fetch = unpacked(server, "uv", programs.find("uv", pinned=True))
    install = f"/tmp/uv pip install --no-python-downloads --target . --default-index {url} blinker"
    return f"{fetch} && {install} && python3 -c 'import blinker; print(\"it works\")'"


def git_over_ssh(sshd):
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", sshd.directory / "shop.git"], check=True)
    url = f"ssh://git@git.localhost:{sshd.port}{sshd.directory}/shop.git"
    known = f"[git.localhost]:{sshd.port} {sshd.key.with_suffix('.pub').read_text()}"
    return f"""umask 077; mkdir ~/.ssh; echo '{sshd.key.read_text()}' > ~/.ssh/id_ed25519
echo '{known}' > ~/.ssh/known_hosts
git init -q -b main one && git -C one commit -q --allow-empty -m 'it works' && git -C one push -q {url} main
git clone -q {url} two && git -C two log --format=%s"""


@pytest.mark.acceptance
@pytest.mark.needs("java", "mvn", "node", "npm", "go", "ssh", "ssh-keygen")
async def test_real_tools_need_no_settings(deployment, provider, new_server, tmp_path):
    if provider == "docker":
        deployment.configure(docker_image=docker.image_with_build_tools())
    server = new_server(lambda request: None, address="repo.localhost", tls=True)
    deployment.setenv(TOKEN="the-token")
    with Sshd(tmp_path / "sshd") as sshd:
        scripts = {tool.__name__: tool(server, tmp_path) for tool in (maven, gradle, yarn, node, go, uv)}
        scripts["ssh"] = git_over_ssh(sshd)
        told = await run(
            deployment,
            [
                f"{NO_PROXY_VARIABLES}; trap 'rm -rf /tmp/*' EXIT; mkdir {name}; cd {name}\n{script}"
                for name, script in scripts.items()
            ],
            sandbox=Sandbox(network=[server.host, f"git.localhost:{sshd.port}"], ca_certificates=[server.ca]),
            # With a secret for the host, each tool meets the proxy's certificate, as it does on port 443.
            secrets=[Secret("TOKEN", hosts=[server.host])],
        )

    failed = {
        name: text for name, text in zip(scripts, told, strict=True) if "it works" not in text.split("\n")
    }
    assert not failed, "\n".join(failed.values())


async def test_git_pushes_with_a_secret_and_no_login_in_the_url(deployment, tmp_path):
    shop = tmp_path / "shop.git"
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", shop], check=True)
    subprocess.run(["git", "-C", shop, "config", "http.receivepack", "true"], check=True)
    deployment.setenv(TOKEN="the-token")
    own_setting = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "user.name", "GIT_CONFIG_VALUE_0": "Ours"}
    with serving(GitHost, root=tmp_path, token="the-token") as forge:
        start = f"git init -q -b main && git remote add origin {forge.url}/shop.git"
        [told] = await run(
            deployment,
            [f"{start} && git commit -q --allow-empty -m first && git push -q origin main && echo pushed"],
            sandbox=Sandbox(network=[forge.url.removeprefix("http://")], env=own_setting),
            secrets=[Secret("TOKEN", hosts=[HOST])],
        )
    assert told == "pushed\n"
    assert subprocess.check_output(["git", "-C", shop, "log", "--format=%an: %s"]) == b"Ours: first\n"
