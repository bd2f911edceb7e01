"""A second task installs nothing, with real package managers and on every provider."""

import pytest

from outlast import Agent, Sandbox
from outlast.testing import call
from tests.support import docker
from tests.support import package_indexes as indexes
from tests.support.e2b_server import E2BServer
from tests.support.modal_server import ModalServer
from tests.support.web_server import WebServer

pytestmark = pytest.mark.acceptance


def node(project, index):
    indexes.npm_project(project, index, "semver@7.6.3")
    return "npm ci --prefix project", "project/node_modules/.bin/semver -i minor 3.0.0"


def python(project, index):
    indexes.unpack_flask(project)
    url = indexes.publish_wheels(index, indexes.downloaded(*indexes.FOR_FLASKS_TESTS).iterdir())
    install = f"cd project && python3 -m venv .venv && .venv/bin/pip install -q --retries 0 -i {url} -e ."
    return install, "project/.venv/bin/flask --version | sed -n 's/^Flask //p'"


def run_the_prompt(request):
    return request.last_result if request.turn else call("shell", command=request.prompt)


@pytest.mark.parametrize("make", [pytest.param(node, marks=pytest.mark.needs("npm")), python])
async def test_a_second_task_on_another_worker_asks_nothing_of_the_index(deployment, tmp_path, make):
    deployment.script(run_the_prompt)
    with WebServer(tmp_path / "index") as index:
        install, use = make(tmp_path / "project", index)
        agent, requests = Agent("coder", sandbox=Sandbox(network=[index.host], prepare=[install])), []
        for home in ("one", "another"):
            deployment.configure(home=tmp_path / home)
            async with deployment.serving(agent):
                status = await deployment.client.run(use, files=[tmp_path / "project"])
            assert (status.result, status.warnings) == ("3.1.0\n", [])
            requests.append(len(index.received))
    assert 0 < requests[0] == requests[1]


async def test_the_model_is_told_which_host_the_build_was_refused(deployment, tmp_path):
    deployment.script(run_the_prompt)
    with WebServer(tmp_path / "listed") as listed, WebServer(tmp_path / "index") as index:
        fetch = f"python3 -c 'import urllib.request as r; r.urlopen(\"{index.url}\")'"
        await deployment.serve(Agent("coder", sandbox=Sandbox(network=[listed.host], prepare=[fetch])))
        status = await deployment.client.run("true")
    assert f"The network refused {index.host}" in status.result and not index.received


@pytest.mark.parametrize("provider", ["docker", "modal", "e2b"])
async def test_every_provider_builds_once(deployment, provider):
    deployment.configure(sandbox=provider)
    if provider == "docker":
        deployment.configure(docker_image=docker.image())
    else:
        server = deployment.cleanup.enter_context({"modal": ModalServer, "e2b": E2BServer}[provider]())
        deployment.setenv(**server.variables(deployment.directory))
    deployment.script(run_the_prompt)
    install = "mkdir node_modules; python3 -c 'import uuid; print(uuid.uuid4())' | tee node_modules/id ~/id"
    await deployment.serve(Agent("coder", sandbox=Sandbox(prepare=[install])))
    results = [(await deployment.client.run("cat node_modules/id ~/id")).result for _ in range(2)]
    [built] = {line for result in results for line in result.splitlines()[-2:]}
    assert len(built) == 36
