"""The whole of docker-compose.yml on a real engine, with the image that the real Dockerfile builds.

No image can be pulled here. Temporal's development server stands in for its production image, with the
settings of deploy/temporal.yaml. SeaweedFS is the same version from conda-forge. PostgreSQL, the schema job
and Temporal's UI are containers that do nothing.
"""

import json
import os
import shutil
import subprocess
import uuid

import pytest

from outlast.core import programs
from tests.operations import images
from tests.operations.compose import FILLED_IN, env_file, temporal_settings
from tests.support import docker
from tests.support.deployment import ROOT
from tests.support.waiting import until

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1200)]

TOKEN = FILLED_IN["OUTLAST_TOKENS"].partition(":")[2]
MODEL_PORT = 8000
APP = f"""
from outlast import Agent, tool
from outlast.testing import ScriptedModel, call

COMMAND = "echo once >> lines; sleep 20"
LOOK = "cat file lines; id -u; test -e /opt/outlast/pyvenv.cfg || echo apart"
TURNS = [call("shell", command="echo kept > file"), call("shell", command=COMMAND), call("ship")]


def script(request):
    turns = [*TURNS, call("shell", command=LOOK)]
    return turns[request.turn] if request.turn < len(turns) else "|".join(request.results[-2:])


ScriptedModel(script, port={MODEL_PORT}).__enter__()
mine = Agent("mine", tools=[tool(lambda: "shipped", name="ship", needs_approval=True)])
"""


def stand_ins():
    """The override file. It changes the images, and publishes no port."""
    settings = [f"--dynamic-config-value={name}={value}" for name, value in temporal_settings().items()]
    idle = {"entrypoint": ["sleep", "infinity"], "init": True, "healthcheck": {"test": ["CMD", "true"]}}
    theirs = {
        "postgres": idle,
        "temporal-ui": idle,
        "temporal-schema": {"entrypoint": ["true"]},
        "temporal": {
            "entrypoint": ["temporal", "server", "start-dev", "--headless", "--ip=0.0.0.0", *settings]
        },
        # Its client would otherwise wait for an answer to a look-up that only an outside server could give.
        "temporal-namespace": {"environment": {"TEMPORAL_ADDRESS": "passthrough:///temporal:7233"}},
        "s3": {"entrypoint": ["weed"]},
    }
    services = {name: {"image": images.BASE, **changes} for name, changes in theirs.items()}
    services |= {name: {"image": images.APP} for name in ("s3-bucket", "worker", "desk")}
    lines = ["services:"]
    for name, changes in services.items():
        lines += [f"  {name}:", "    dns: [127.0.0.1]", "    ports: !reset []", "    build: !reset null"]
        lines += [f"    {key}: {json.dumps(value)}" for key, value in changes.items()]
    return "\n".join(lines)


@pytest.fixture
def compose(tmp_path):
    """Runs `docker-compose` in a copy of the project, and returns its output."""
    images.build(docker.engine())
    shutil.copy(ROOT / "docker-compose.yml", tmp_path)
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    (tmp_path / "app").mkdir()
    (tmp_path / "app/agents.py").write_text(APP)
    (tmp_path / "docker-compose.override.yml").write_text(stand_ins())
    model = f"http://127.0.0.1:{MODEL_PORT}/v1"
    variables = {"OUTLAST_APP_DIR": "./app", "OUTLAST_APP": "agents.py", "OPENAI_BASE_URL": model}
    (tmp_path / ".env").write_text(env_file(**FILLED_IN, **variables))
    env = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
    program = [programs.find("docker-compose"), "--project-name", f"outlast-test-{uuid.uuid4().hex[:8]}"]

    def compose(*arguments):
        done = subprocess.run(
            [*program, *arguments],
            cwd=tmp_path,
            env=env | {"HOME": str(tmp_path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    try:
        yield compose
    finally:
        print(compose("logs", "--tail", "30"))
        compose("down", "--volumes", "--timeout", "0")


def test_a_task_goes_through_a_killed_worker_container_and_an_approval(compose):
    def on_desk(*command):
        return compose("exec", "-T", "desk", *command)

    def api(path, body=None):
        sending = ["--json", json.dumps(body)] if body else []
        url, authorization = f"http://127.0.0.1:8765/api/{path}", f"Authorization: Bearer {TOKEN}"
        return json.loads(on_desk("curl", "--fail-with-body", "-sS", "-H", authorization, *sending, url))

    def worker_in_the_command():
        workers = map(docker.engine().containers.get, compose("ps", "--quiet", "worker").split())
        return next((each for each in workers if "sleep 20" in str(each.top()["Processes"])), None)

    compose("up", "--wait")
    on_desk("outlast", "start", "Ship it.", "--id", "ship")
    until(worker_in_the_command, timeout=120, every=0.2).kill()

    [approval] = until(lambda: api("task?id=ship")["approvals"], timeout=180, every=1)
    decided = api("task/decide?id=ship", {"approval": approval["id"], "approved": True})
    result = until(lambda: api("task?id=ship")["result"], timeout=120, every=1)

    assert result.startswith("shipped|kept\nonce\n") and "apart" in result, result
    assert "ops" in str(decided)
    on_desk("outlast", "check")
    listed = compose("exec", "-T", "s3", "sh", "-c", "find /data -type f -exec lsattr {} +").splitlines()
    assert listed and all("S" in line.split()[0] for line in listed), "the store's writes are synchronous"
    logs = compose("logs", "desk")
    assert "8765" in logs and "token=" not in logs and TOKEN not in logs
    assert on_desk("find", "/home/outlast", "-name", "web-token") == ""
