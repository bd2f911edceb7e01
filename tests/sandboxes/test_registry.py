"""Providers of one's own: from a class or an entry point, and checked when the worker starts."""

from typing import ClassVar

import pytest
from pydantic import BaseModel

from outlast import Agent, OutlastError, Sandbox
from outlast.core.settings import Settings
from outlast.sandboxes import open_provider
from outlast.sandboxes.providers.local import LocalProvider
from outlast.sandboxes.registry import Providers
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call


class Regional(LocalProvider):
    name = "regional"
    regions: ClassVar[list[str]] = []

    class Options(BaseModel, extra="forbid"):
        region: str

    async def create(self, spec):
        self.regions.append(spec.config.options.get("region"))
        await super().create(spec)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (metadata := tmp_path / "theirs-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        f"[outlast.sandbox_providers]\nregional = {__name__}:Regional\nlocal = {__name__}:Regional\n"
        "gone = not_installed:Gone\nodd = os:getcwd\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


async def test_a_task_runs_on_a_provider_given_as_a_class(deployment):
    deployment.script([call("shell", command="echo hi > greeting"), "Done."])
    await deployment.serve(Agent("a", sandbox=Sandbox(provider=Regional, options={"region": "eu"})))

    status = await deployment.client.run("Greet.")

    assert (status.state, Regional.regions[-1]) == ("completed", "eu")
    assert TaskStore(deployment.client.store, status.id).at(2).sandbox.provider == "regional"
    assert await deployment.text(status.id, "greeting") == "hi\n"


@pytest.mark.parametrize(
    ("sandbox", "cause"),
    [
        (Sandbox(provider=Regional), "options: region"),
        (Sandbox(options={"region": "eu"}), "local sandbox's options: region"),
        (Sandbox(gpu="T4"), "GPU"),
        ("podman", "No sandbox provider is named 'podman'.*local, docker, modal, e2b"),
    ],
)
async def test_a_worker_does_not_start_with_a_sandbox_that_cannot_be_had(deployment, sandbox, cause):
    deployment.script([])
    with pytest.raises(OutlastError, match=f"Agent 'second': .*{cause}"):
        async with deployment.serving(Agent("first"), Agent("second", sandbox=sandbox)):
            pass


def test_an_entry_point_adds_a_provider_and_replaces_none(installed):
    assert type(open_provider("regional", Settings(), "ours")) is Regional
    assert type(open_provider("local", Settings(), "ours")) is LocalProvider
    for name, cause in [("gone", "does not load.*not_installed"), ("odd", "not a subclass")]:
        with pytest.raises(OutlastError, match=cause):
            open_provider(name, Settings(), "ours")


def test_one_name_leads_to_one_class():
    for classes in ([Regional, type("Twin", (Regional,), {})], [type("Twin", (LocalProvider,), {})]):
        with pytest.raises(OutlastError, match="give Twin another name"):
            Providers(Settings(), "ours", [Sandbox(provider=kind) for kind in classes])
