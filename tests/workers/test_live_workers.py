"""Which workers are alive, what they serve, and who may join them."""

import json

import pytest

from outlast import Agent, OutlastError
from outlast.temporal import workers
from tests.cli.support import outlast


async def findings(*arguments, code):
    report = json.loads((await outlast("doctor", *arguments, "--json", code=code)).stdout)
    return {finding["part"]: finding for finding in report}


@pytest.mark.usefixtures("patient_questions")
async def test_live_workers_say_what_they_serve_and_refuse_another_store(deployment, tmp_path):
    deployment.script([])
    ours = deployment.client
    assert await ours.agents() == []

    async with deployment.serving(Agent("lead", description="Plans."), Agent("coder")):
        assert [(agent.name, agent.description) for agent in await ours.agents()] == [
            ("lead", "Plans."),
            ("coder", ""),
        ]
        assert (await findings(code=0))["worker"]["detail"].startswith("1 serving coder, lead")
        app = deployment.write_app("from outlast import Agent; new = Agent('new')")
        assert "No worker has new" in (await findings(app, code=1))["worker"]["detail"]

        deployment.configure(store=tmp_path / "another")
        assert "another store" in (await findings(code=1))["worker"]["detail"]
        with pytest.raises(OutlastError, match=r"with another store.*give both one OUTLAST_STORE"):
            async with deployment.serving():
                pass

    assert not await ours.has_worker(), "Temporal still lists it, but its lock is free"
    async with deployment.serving():
        [worker] = await ours.workers()
        assert worker.store_url.endswith("another")


async def test_a_dead_worker_that_temporal_still_lists_counts_for_nothing(deployment, tmp_path, monkeypatch):
    deployment.script([])
    deployment.configure(home=tmp_path / "elsewhere")
    async with deployment.serving(Agent("a", sandbox_tools=False)):
        pass
    deployment.configure(home=deployment.home, store=tmp_path / "another")
    monkeypatch.setattr(workers, "ANSWER_TIMEOUT", workers.ANSWER_TIMEOUT / 4)
    assert await deployment.client.has_worker()

    assert "No worker answers" in (await findings(code=1))["worker"]["detail"]
    async with deployment.serving():
        assert await deployment.client.has_worker()


async def test_doctor_tries_each_agents_own_sandbox(deployment):
    deployment.script([])
    app = deployment.write_app("""
        from outlast import Agent, Sandbox
        fine = Agent("fine")
        starved = Agent("starved", sandbox=Sandbox(memory_mb=1))
    """)

    sandbox = (await findings(app, code=1))["sandbox"]

    assert sandbox["outcome"] == "failed" and sandbox["detail"].startswith("Agent 'starved'")
    assert deployment.sandboxes() == []


@pytest.mark.parametrize("option", ["manifest=Manifest({'data': Mount(URL)})", "mountable=[URL]"])
async def test_doctor_tries_an_agents_mounts(deployment, s3_url, option):
    deployment.script([])
    app = deployment.write_app(f"""
        from outlast import Agent, Manifest, Mount
        URL = "s3://no-such-bucket/data"
        plain, reader = Agent("plain"), Agent("reader", {option})
    """)

    sandbox = (await findings(app, code=1))["sandbox"]

    assert sandbox["outcome"] == "failed" and sandbox["detail"].startswith("Agent 'reader'")
    assert "mount" in sandbox["detail"] and deployment.sandboxes() == []


async def test_doctor_refuses_an_endpoint_that_ends_in_the_bucket(deployment, s3_url, minio):
    deployment.script([])
    deployment.configure(store=s3_url)
    deployment.setenv(AWS_ENDPOINT_URL=f"{minio.endpoint}/{s3_url.split('/')[2]}/")

    store = (await findings(code=1))["store"]

    assert store["outcome"] == "failed" and "must not end in a bucket" in store["detail"]
