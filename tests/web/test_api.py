"""The API on real tasks."""

import io
import subprocess
import tarfile
import threading
from contextlib import aclosing

import httpx
import pytest

from outlast import Agent, ask_user, wait_for_event
from outlast.testing import call, say
from tests.support.waiting import until_async
from tests.web.support import LEAD, Desk, refusal, shipper, write_tree


async def test_attachments_steps_and_downloads_under_an_awkward_id(deployment, desk):
    task = "../team/a b?c#d%2F/é"
    odd = "mkdir d; printf '<b>' > \"d/$(printf 'a\\377\\n\"; b.html')\"; ln -s /etc/passwd link"
    deployment.script(
        [call("shell", command="echo two >> 'my \"é\".txt'"), call("shell", command=odd), "Done."]
    )
    await deployment.serve()
    form = {"prompt": "One\r\nTwo", "id": task, "limits": '{"turns": 5}'}
    started = await desk.http.post("/api/tasks", data=form, files={"files": ('my "é".txt', b"one\n")})
    assert (started.status_code, started.json()) == (201, {"id": task})

    events = [event async for event in desk.events(task)]
    assert [event["id"] for event in events if event["event"] == "step"] == list("012345")
    assert events[-1]["data"]["status"]["result"] == (await desk.get("task", task))["result"] == "Done."
    assert (await desk.get("task/log", task, limit=1))[0]["messages"][0]["text"].startswith("One\nTwo")
    assert [entry["step"] for entry in await desk.get("task/log", task, first=4)] == [4, 5]
    assert [listed["id"] for listed in await until_async(lambda: desk.get("tasks", state="completed"))] == [
        task
    ]

    [change] = (await desk.get("task/diff", task, step=2))["files"]
    assert change["patch"].endswith(" one\n+two\n")
    assert [(await desk.get("task/diff", task, **at))["total"] for at in ({"step": 3}, {"step": 4}, {})] == [
        0,
        2,
        3,
    ]

    root = (await desk.get("task/files", task, folder=""))["files"]
    assert [file["path"] for file in root] == ["d", "link", 'my "é".txt']
    [file] = (await desk.get("task/files", task, folder="d"))["files"]
    query = f"{httpx.QueryParams(id=task)}&path="
    download = await desk.http.get(f"/api/task/file?{query}{file['quoted']}")
    assert (download.content, download.headers["content-type"]) == (b"<b>", "application/octet-stream")
    assert download.headers["x-content-type-options"] == "nosniff"
    assert download.headers["content-disposition"] == (
        "attachment; filename=\"a____ b.html\"; filename*=UTF-8''a__%22%3B%20b.html"
    )
    for path in ("link", "d", "../../etc/passwd", ""):
        assert refusal(await desk.http.get(f"/api/task/file?{query}{path}")) == (404, "unknown_file")

    ticket = (await desk.http.post(f"/api/task/ticket?{query}{root[2]['quoted']}&step=0")).json()["url"]
    assert (await desk.stranger.get(ticket)).content == b"one\n"
    for other in (ticket.replace("step=0", "step=2"), f"{ticket}&step=2", ticket.replace("/file?", "/log?")):
        assert (await desk.stranger.get(other)).status_code == 401

    async def fetched(of, **query):
        issued = await desk.http.post("/api/task/ticket", params={"id": task, "of": of, **query})
        url = issued.json()["url"]
        assert (await desk.stranger.get(url.replace(f"/{of}?", "/file?"))).status_code == 401
        return (await desk.stranger.get(url)).content

    assert (await fetched("patch", step=2)).decode() == change["patch"]
    with tarfile.open(fileobj=io.BytesIO(await fetched("archive", changed=True, since=2))) as archive:
        assert archive.getnames() == ['d/a\udcff\n"; b.html', "link"]
        assert archive.getmember("link").linkname == "/etc/passwd"
        assert archive.extractfile(archive.getmembers()[0]).read() == b"<b>"

    assert refusal(await desk.post("fork", task, step=99)) == (404, "unknown_step")
    assert refusal(await desk.post("say", task, text="Hello")) == (409, "task_ended")
    for route in ("", "/log", "/events", "/outline", "/diff", "/files", "/patch", "/archive", "/family"):
        assert refusal(await desk.http.get(f"/api/task{route}?id=nothing")) == (404, "unknown_task")


async def test_a_downloaded_repository_runs_nothing_that_the_sandbox_wrote(deployment, desk, tmp_path):
    ran = f"touch {tmp_path}/ran"
    command = f"""git init -q shop && cd shop && echo one > a.txt && git add -A &&
    git -c user.name=A -c user.email=a@example.com commit -qm One && git config core.fsmonitor '{ran}' &&
    mkdir -p .git/hooks ../other && echo '{ran}' > .git/hooks/post-checkout && chmod +x .git/hooks/* &&
    echo 'gitdir: ../shop/.git' > ../other/.git"""
    deployment.script([call("shell", command=command), "Done."])
    await deployment.serve()
    task = (await deployment.client.run("Commit.")).id

    async def fetched(**query):
        response = await desk.http.get("/api/task/archive", params={"id": task, **query})
        return response.content

    subprocess.run(["tar", "xz"], input=await fetched(), cwd=tmp_path, check=True)
    used = "git status --short && git checkout -qb two && git log --format=%s"
    assert subprocess.check_output(used, shell=True, cwd=tmp_path / "shop") == b"One\n"
    assert not (tmp_path / "ran").exists() and not (tmp_path / "other/.git").exists()
    with tarfile.open(fileobj=io.BytesIO(await fetched(changed=True, all=True))) as archive:
        assert archive.getnames() == ["shop/a.txt"]


async def test_an_uploaded_repository_reaches_nothing_else_on_the_server(deployment, desk, tmp_path):
    for name in ("theirs", "ours"):
        write_tree(tmp_path / name, {"a.txt": name})
        subprocess.run("git init -q && git add -A", shell=True, cwd=tmp_path / name, check=True)
    with (tmp_path / "theirs/.git/config").open("a") as config:
        config.write(f"[core]\nfsmonitor = touch {tmp_path}/ran\n")
    found = [path for path in (tmp_path / "theirs").rglob("*") if path.is_file()]
    files = [("tree", (str(path.relative_to(tmp_path)), path.read_bytes())) for path in found]

    asked = await desk.http.post("/api/tasks/left-out", data={"paths": '["a.txt", "../x"]'}, files=files)
    assert asked.json() == {"left_out": [], "missing": []}
    files.append(("tree", ("link/.git", f"gitdir: {tmp_path}/ours/.git")))
    task = (await desk.http.post("/api/tasks", data={"prompt": "Go."}, files=files)).json()["id"]
    assert "link/.git" in (await desk.get("task/outline", task))["notices"][0]
    assert not (tmp_path / "ran").exists()
    await (await deployment.handle(task)).terminate()


async def test_the_first_decision_stands_under_the_name_of_its_token(deployment, desk):
    agent, shipped = shipper()
    deployment.script([call("deploy", target="a") + call("deploy", target="b"), "Done."])
    async with deployment.serving(agent):
        task = (await desk.http.post("/api/tasks", json={"prompt": "Ship."})).json()["id"]
        await deployment.approvals(task, 2)
        await until_async(lambda: desk.get("approvals"))
        first, second = await desk.get("approvals", task)
        assert (first["task"], first["arguments_json"]) == (task, {"target": '"a"'})

        unknown = await desk.post("decide", task, approval="guess", approved=True)
        assert refusal(unknown) == (404, "unknown_approval")
        edit = {"approval": first["id"], "approved": True, "arguments": {"target": "c", "build": 2**64 + 1}}
        for _ in range(2):
            won = await desk.post("decide", task, **edit)
            assert (won.status_code, won.json()["decision"]["by"]) == (200, "ops")
        lost = await desk.post("decide", task, token=LEAD, approval=first["id"], approved=False)
        assert refusal(lost) == (409, "already_decided")
        assert lost.json()["decision"] == won.json()["decision"]
        await desk.post("decide", task, approval=second["id"], approved=False, reason="wrong folder")
        await deployment.client.wait(task)

    assert shipped == [("c", 2**64 + 1)]
    assert "wrong folder" in (await deployment.results(task))[1].text


async def test_steering_is_signed_with_the_name_of_the_token(deployment, desk):
    model = deployment.script(say("Anything else?"))
    await deployment.serve(Agent("helper", sandbox_tools=False, human_input="always"))
    task = await deployment.client.start("Help.")

    async def heard(task):
        await deployment.until(task, lambda status: status.awaiting_input and status.step > last)
        messages = (message for entry in await desk.get("task/log", task) for message in entry["messages"])
        return [(message["by"], message["text"]) for message in messages if message.get("source") == "person"]

    last = 0
    await heard(task)
    for verb, state in [("pause", "paused"), ("resume", "waiting")]:
        assert (await desk.post(verb, task)).status_code == 204
        await deployment.until(task, lambda status, state=state: status.state == state)
    await desk.post("say", task, text="One")
    last = 2
    assert await heard(task) == [("ops", "One")]

    await desk.post("cancel", task)
    last = (await deployment.until(task, lambda status: status.state == "cancelled")).step + 1
    await desk.post("resume", task, token=LEAD, message="Two")
    assert await heard(task) == [("ops", "One"), ("lead", "Two")]

    fork = (await desk.post("fork", task, step=1, say="Three", model="another")).json()["id"]
    last = 2
    assert await heard(fork) == [("ops", "Three")]
    assert model.requests[-1].model == "another"
    assert (await desk.get("task/outline", fork))["forked_from"] == {"task": task, "step": 1}


async def test_an_event_is_sent_once_under_its_id(deployment, desk):
    deployment.script([call("wait_for_event", name="ci"), lambda request: request.last_result])
    task = await deployment.client.start("Wait for the build.")
    for _ in range(2):
        assert (await desk.post("send", task, name="ci", data=[7], id="run-1")).status_code == 204
    assert refusal(await desk.post("send", task, name="ci", data=[8], id="run-1")) == (409, "id_reused")
    await deployment.serve(Agent("waiter", sandbox_tools=False, tools=[wait_for_event]))
    assert (await deployment.client.wait(task)).result == "[7]"


async def test_the_board_has_first_what_needs_a_person(deployment, desk):
    waits = {"Ask.": call("ask_user", question="Why?"), "Wait.": call("wait_for_event", name="ci")}
    deployment.script(lambda request: waits[request.prompt])
    await deployment.serve(Agent("waiter", sandbox_tools=False, tools=[ask_user, wait_for_event]))
    for prompt in waits:
        await deployment.client.start(prompt)

    async def both_wait():
        board = await desk.get("board")
        return board["counts"] == {"waiting": 2} and board

    assert [task["title"] for task in (await until_async(both_wait))["tasks"]] == ["Ask.", "Wait."]


async def test_a_stream_goes_on_after_the_server_stops_under_it(deployment, desk, caplog):
    go_on = threading.Event()
    deployment.cleanup.callback(go_on.set)
    broken = say("one ", "two ", "three ", "four ", "five").paced(go_on).dropped(after=4)
    deployment.script([broken.times(1, then=say("The final ", "text."))])
    await deployment.serve(Agent("writer", sandbox_tools=False))
    task = await deployment.client.start("Write.")

    with pytest.raises(httpx.TransportError):
        async with aclosing(desk.events(task)) as events:
            async for event in events:
                if event["event"] == "output":
                    await desk.stop()
    assert [record.message for record in caplog.records if record.name.startswith("uvicorn")] == []

    await desk.start(desk.port)
    seen = []
    async for event in desk.events(task, {"Last-Event-ID": "0"}):
        seen.append(event)
        if event["event"] == "output":
            go_on.set()
    outputs = [event["data"] for event in seen if event["event"] == "output"]
    assert (outputs[0]["text"], outputs[0]["restart"]) == ("one ", True)
    [step] = [event["data"] for event in seen if event["event"] == "step"]
    assert (step["step"], step["messages"][0]["text"]) == (1, "The final text.")


async def test_a_missing_step_and_a_taken_id_are_the_callers_faults(deployment, desk):
    deployment.script(["Done."])
    await deployment.serve()
    task = (await deployment.client.run("Go.")).id

    missing = await desk.http.get("/api/task/diff", params={"id": task, "step": 9})
    assert refusal(missing) == (404, "unknown_step") and "no step 9" in missing.text

    deployment.configure(task_queue="another")
    async with Desk() as other:
        taken = await other.http.post("/api/tasks", json={"prompt": "Go.", "id": task})
    assert refusal(taken) == (409, "task_exists")
