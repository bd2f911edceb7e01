"""An id stands for its whole request, and no id or signal is large enough to hurt another task."""

import pytest

from outlast import Agent, Limits, OutlastError, tool
from outlast.manifests import Local, Manifest, Mount
from outlast.testing import call
from tests.cli.support import refusal
from tests.support.waiting import until_async
from tests.tasks.support import failure_of, heard, new_id, start
from tests.web import support as web

TEMPORALS_LIMIT = 2 * 2**20
deploy = tool(lambda target: "shipped", name="deploy", needs_approval=True)


async def differing(starting):
    """The field that a second start is refused for."""
    with pytest.raises(OutlastError) as error:
        await starting
    assert error.value.kind == "task_exists"
    return error.value.message.split("`")[1]


async def test_an_id_with_another_request_is_refused_on_every_interface(deployment, tmp_path):
    deployment.configure(tokens=web.NAMED_TOKENS)
    deployment.script("Done.")
    await deployment.serve(Agent("coder"), Agent("other"))
    client, id, file = deployment.client, new_id(), tmp_path / "a.txt"
    file.write_text("one")
    same = {"id": id, "files": [file], "context": {"pair": (1, 2)}}
    await client.run("Work.", **same)

    file.touch()
    assert await client.start("Work.", **same) == id
    others = {
        "agent": "other",
        "verify": "true",
        "limits": Limits(turns=3),
        "context": {"pair": (2, 1)},
        "labels": {"team": "a"},
        "attempts": 2,
        "files": [],
        "git": {"url": "https://example.com/a.git"},
        "workspace": {"task": id},
    }
    for name, value in others.items():
        assert await differing(client.start("Work.", **same | {name: value})) == name
    file.write_text("two")
    assert await differing(client.start("Work.", **same)) == "files"
    assert await differing(client.fork(id, 0, id=id))

    assert "exists" in await refusal("start", "Work.", "--id", id, "--file", file)
    async with web.Desk() as desk:
        response = await desk.http.post("/api/tasks", json={"prompt": "Work.", "id": id, "verify": "true"})
        assert web.refusal(response) == (409, "task_exists")
    whole = {"prompt": "Work.", "files": {"a.txt": "one"}, "context": {"pair": [1, 2]}}
    for other in ({"files": {"a.txt": "two"}}, {"files": {}}, {"verify": "true"}):
        assert (await failure_of(await start(deployment, whole | other, id=id))).type == "task_exists"
    for resuming in (whole, {"prompt": "Work."}, {"prompt": "Work.", "limits": {"turns": 9}}):
        assert (await (await start(deployment, resuming, id=id)).result())["result"] == "Done."
    assert len(deployment.model.requests) == 1


async def test_a_forks_id_stands_for_its_step_and_its_message(deployment):
    deployment.script("Done.")
    await deployment.serve(Agent("coder"))
    client, id = deployment.client, new_id()
    origin = (await client.run("Work.")).id

    for _ in range(2):
        await client.wait(await client.fork(origin, 1, id=id, say="More."))

    assert await heard(deployment, id) == ["More."]
    assert await differing(client.fork(origin, 1, id=id, say="Less.")) == "say"
    assert await differing(client.fork(origin, 0, id=id, say="More.")) == "origin"


async def test_an_id_stands_for_its_mounts(deployment, s3_url, tmp_path):
    deployment.configure(store=s3_url)
    client, id = deployment.client, new_id()
    (tmp_path / "a.txt").write_text("one")

    def starting(folder="2026"):
        data = Mount(f"{s3_url.removesuffix('store')}{folder}/", read_only=False)
        manifest = Manifest({"data": data, "mine": Local(tmp_path, mount=True)})
        return client.start("Work.", id=id, manifest=manifest)

    assert await starting() == await starting()
    assert await differing(starting("2027")) == "files"
    (tmp_path / "a.txt").write_text("another")
    assert await differing(starting()) == "files"


async def test_an_id_of_any_size_is_refused_or_served_and_the_inbox_stays_whole(deployment):
    deployment.script([call("handoff", agent="b" * 64), call("deploy", target="x" * 2000), "Done."])
    await deployment.serve(Agent("a", handoffs=["b" * 64]), Agent("b" * 64, tools=[deploy]))
    client = deployment.client
    served = [new_id() + "é" * 84, f"../{new_id()}/\"'\\ %2F"]
    refused = [new_id() + "é" * 96, new_id().ljust(1000, "x"), f"{new_id()}\n"]

    for id in refused:
        assert (await failure_of(await start(deployment, {"prompt": "Ship."}, id=id))).type == "bad_id"
        with pytest.raises(OutlastError, match="1 to 200 bytes"):
            await client.start("Ship.", id=id)
    handles = [await start(deployment, {"prompt": "Ship."}, id=id) for id in served]

    async def inbox():
        approvals = await client.approvals()
        return len(approvals) == len(served) and approvals

    approvals = await until_async(inbox, 60)
    assert {task.id for task in await client.list()} >= set(served)
    for approval in approvals:
        assert approval.arguments == {"target": "x" * 2000}
        await client.approve(approval.task, approval.id)
    for handle in handles:
        assert (await handle.result())["result"] == "Done."
        assert (await (await start(deployment, {"prompt": "Ship."}, id=handle.id)).result())["step"] == 5


async def test_an_input_just_under_temporals_limit_fails_with_the_cause(deployment):
    deployment.script("Done.")
    await deployment.serve(Agent("coder"))

    cause = await failure_of(await start(deployment, {"prompt": "x" * (TEMPORALS_LIMIT - 100)}))

    assert (cause.type, "2,090,000 bytes" in cause.message) == ("bad_input", True)


@pytest.mark.acceptance
@pytest.mark.parametrize("opening", [[], [call("handoff", agent="b")]], ids=["root", "child"])
async def test_signals_of_any_size_are_refused_or_heard_and_hurt_nobody(deployment, opening):
    gated = call("deploy", target="prod")
    deployment.script(
        lambda request: "Done." if request.turn > len(opening) else [*opening, gated][request.turn],
        record=False,
    )
    await deployment.serve(Agent("a", tools=[deploy], handoffs=["b"]), Agent("b", tools=[deploy]))
    client = deployment.client
    task, bystander = await client.start("Work."), await client.start("Work.")
    [approval], handle = await deployment.approvals(task), await deployment.handle(task)
    texts = ["x" * (TEMPORALS_LIMIT - 100), *(f"{number} " + "y" * 10**6 for number in range(27))]

    with pytest.raises(Exception, match=r"(?i)size|large"):
        await handle.signal("say", {"text": "z" * TEMPORALS_LIMIT})
    for name in ("decide", "event", "pause?"):
        await handle.signal(name, {"junk": "j" * 1_900_000})
    for text in texts:
        await handle.signal("say", {"text": text})
    await client.approve(bystander, (await deployment.approvals(bystander))[0].id)
    assert (await client.wait(bystander)).result == "Done."
    await client.approve(task, approval.id)

    assert (await client.wait(task)).result == "Done."
    assert (await heard(deployment, task) == texts) is True  # Spares pytest a diff of 29 MB.
