"""What a lead gets back from its sub-agents."""

import threading

import pytest
from pydantic import BaseModel

from outlast import File, Manifest, OutlastError, Sandbox
from outlast.testing import call, error, say
from tests.support.web_server import WebServer
from tests.teams.support import by_prompt, delegating, files_of, member, states, write

LINES = "".join(f"line {number}\n" for number in range(1, 10))
START = Manifest({"f.txt": File(LINES)})


async def test_children_work_apart_and_merge_in_call_order(deployment):
    second_is_done = threading.Event()
    model = deployment.script(
        by_prompt(
            lead=[delegating("top", "bottom")],
            top=[write("f.txt", LINES.replace("line 1", "top")), say("Top done.").after(second_is_done)],
            bottom=[write("f.txt", LINES.replace("line 9", "bottom")) + write("new", "n"), "Bottom done."],
        )
    )
    await deployment.serve(member())
    client = deployment.client
    task = await client.start("lead with a private word", manifest=START)
    await deployment.until(task, lambda status: states(status) == ["running", "completed"])
    assert await files_of(client, task) == {"f.txt": LINES}
    second_is_done.set()

    status = await client.wait(task)

    top, bottom = (child.id for child in status.children)
    assert [result.text for result in await deployment.results(task)] == [
        "Top done.\n\nIt changed: f.txt",
        "Bottom done.\n\nIt changed: f.txt, new",
    ]
    assert [entry.call.child for entry in await client.log(task) if entry.call] == [top, bottom]
    assert await deployment.text(task, "f.txt", step=2) == LINES.replace("line 1", "top")
    both = LINES.replace("line 1", "top").replace("line 9", "bottom")
    assert await files_of(client, task) == {"f.txt": both, "new": "n"}
    assert "top" not in await deployment.text(bottom, "f.txt")
    assert all(b"private word" not in each.raw for each in model.requests if each.prompt in ("top", "bottom"))
    assert status.usage.turns == model.request_count == 6


async def test_a_conflict_is_told_and_both_sides_can_be_read(deployment):
    def edit(word):
        return [write("f.txt", LINES.replace("line 5", word)) + write("blob", f"\0{word}"), "Done."]

    deployment.script(by_prompt(lead=[delegating("red", "blue")], red=edit("red"), blue=edit("blue")))
    await deployment.serve(member())

    status = await deployment.client.run("lead", manifest=START)

    assert "Merge conflicts" in status.result and "theirs is at blob~coder-1-1" in status.result
    assert status.warnings == ["Step 3: merge conflict in blob, f.txt"]
    assert await files_of(deployment.client, status.id) == {
        "f.txt": LINES.replace("line 5\n", "<<<<<<< ours\nred\n=======\nblue\n>>>>>>> coder-1-1\n"),
        "blob": "\0red",
        "blob~coder-1-1": "\0blue",
    }


async def test_a_child_that_fails_merges_nothing_and_its_files_stay(deployment):
    deployment.script(
        by_prompt(
            lead=[delegating("bad", "good") + delegating("lost", agent="nobody")],
            bad=[write("half", "done"), error(401, "The key is wrong")],
            good=[write("whole", "done")],
        )
    )
    await deployment.serve(member())

    status = await deployment.client.run("lead")

    assert (status.state, states(status)) == ("completed", ["failed", "completed"])
    failed, _, unknown = await deployment.results(status.id)
    assert failed.is_error and status.children[0].id in failed.text and "The key is wrong" in failed.text
    assert unknown.is_error and "coder" in unknown.text
    assert await files_of(deployment.client, status.id) == {"whole": "done"}
    assert await files_of(deployment.client, status.children[0].id) == {"half": "done"}
    assert status.usage.turns == 5


async def test_a_call_between_two_delegations_is_seen_by_the_later_one(deployment):
    class Report(BaseModel):
        ok: bool

    reply = delegating("first") + write("between", "b") + delegating("second", agent="typed")
    deployment.script(by_prompt(lead=[reply], first=[write("first", "1")], second=['{"ok": true}']))
    await deployment.serve(
        member(), member("typed", output=Report), member("lead", subagents=["coder", "typed"])
    )

    status = await deployment.client.run("lead", agent="lead")

    assert status.result == '{"ok": true}\n\nIt changed no files.'
    assert await files_of(deployment.client, status.children[1].id) == {"first": "1", "between": "b"}


async def test_a_child_cannot_be_resumed_while_its_lead_waits(deployment):
    quick = [write("a", "finished"), "Finished.", "Again."]
    deployment.script(by_prompt(lead=[delegating("slow", "quick")], slow=[call("ship")], quick=quick))
    await deployment.serve(member())
    client = deployment.client
    task = await client.start("lead")
    status = await deployment.until(task, lambda s: s.approvals and states(s) == ["waiting", "completed"])
    child = status.children[1].id
    with pytest.raises(OutlastError, match=f"works for {task}, which would not get"):
        await client.resume(child, "Change it.")

    await client.approve(task, status.approvals[0].id)

    assert (await client.wait(task)).result == "Finished.\n\nIt changed: a"
    await client.resume(child, "Explain it.")
    assert (await client.wait(child)).result == "Again."


async def test_two_workspaces_that_share_two_ancestors_merge_as_in_git(deployment):
    a_only, b_only = LINES.replace("line 1", "a"), LINES.replace("line 9", "b")
    script = {"a": [write("f.txt", a_only)], "b": [write("f.txt", b_only)], "x": [write("f.txt", a_only)]}
    deployment.script(by_prompt(root=[], y=[write("y", "y")], **script))
    await deployment.serve(member())

    async def run(prompt, **options):
        return {"task": (await deployment.client.run(prompt, **options)).id}

    root = await run("root", manifest=START)
    both = [await run("a", workspace=root), await run("b", workspace=root)]
    x, y = await run("x", workspace=both), await run("y", workspace=both)
    for pair in ([x, y], [y, x]):
        merged = await run("", workspace=pair)
        assert await files_of(deployment.client, merged["task"]) == {"f.txt": a_only, "y": "y"}


@pytest.mark.acceptance
async def test_a_merge_leaves_the_leads_database_alone_and_names_what_a_job_has_open(deployment):
    start = """echo 'app.db*' > .gitignore; python3 >/dev/null 2>&1 <<END &
import sqlite3, time
db, log = sqlite3.connect("app.db", isolation_level=None), open("f.txt", "a")
db.executescript("pragma journal_mode=wal; create table t (n)")
while open("/tmp/up", "w") and db.execute("insert into t values (1)"):
    time.sleep(0.05)
END
until [ -e /tmp/up ]; do sleep 0.1; done"""
    count = """python3 -c 'import sqlite3; print(*sqlite3.connect("app.db").execute("select * from t"))'"""
    inodes = "stat -c %i app.db app.db-wal"
    lead = [call("shell", command=f"{start}; {inodes}"), delegating("read"), call("shell", command=inodes)]
    deployment.configure(release_after_s=600)
    deployment.script(by_prompt(lead=lead, read=[call("shell", command=f"{count}; sed -i 1d f.txt")]))
    await deployment.serve(member(sandbox_tools=True))

    status = await deployment.client.run("lead", manifest=START)

    before, merged, after = (result.text for result in await deployment.results(status.id))
    assert before.split()[:2] == after.split()[:2]
    assert "These ignored files stay as they are" in merged
    assert "so restart it and check what it wrote: f.txt" in merged


@pytest.mark.acceptance
async def test_commits_modes_renames_and_the_home_in_real_sandboxes(deployment):
    def shell(command):
        return call("shell", command=f"set -e; {command}")

    set_up = (
        "git config --global user.name A; git config --global user.email a@example.invalid; "
        "seq 100 > old; echo x > gone; echo x > run; git init -qb main; git add .; git commit -qm first"
    )
    look = "git fsck --strict; git log --format=%s; git log -1 --format=%s coder-3-1; git status --short"
    deployment.script(
        by_prompt(
            lead=[
                shell(set_up),
                delegating("rename", "edit"),
                shell(f"{look}; tail -1 new; ls; test -x run; git config core.pager || echo no pager"),
            ],
            rename=[shell("git mv old new; git rm -q gone; git commit -qm rename")],
            edit=[shell("echo 101 >> old; chmod +x run; git commit -qam edit; git config core.pager evil")],
        )
    )
    await deployment.serve(member(sandbox_tools=True))

    status = await deployment.client.run("lead")

    _, renamed, edited, looked = await deployment.results(status.id)
    assert "main was fast-forwarded" in renamed.text and "on the branch coder-3-1" in edited.text
    assert looked.text.startswith("rename\nfirst\nedit\n M new\n M run\n101\nnew\nrun\nno pager"), looked.text
    assert deployment.sandboxes() == []


@pytest.mark.acceptance
async def test_names_that_are_not_utf8_are_merged_and_protected(deployment):
    def make(folder, text):
        return call("shell", command=f"mkdir -p {folder}; echo {text} > {folder}/$(printf 'caf\\351')")

    deployment.script(
        by_prompt(lead=[delegating("one", "two")], one=[make("a", 1)], two=[make("a", 2), make("tests", 2)])
    )
    await deployment.serve(member(sandbox_tools=True, protect=["tests/**"]))

    status = await deployment.client.run("lead")

    first, second = await deployment.results(status.id)
    assert first.text.endswith("It changed: a/caf?") and "a/caf?: Both sides added it" in second.text
    assert (
        "protected paths changed while it ran: tests"
        in (await deployment.results(status.children[1].id))[1].full_text
    )
    assert "1\n=======\n2" in await deployment.text(status.id, "a/caf\udce9")


async def test_the_lead_shows_its_childrens_warnings(deployment):
    deployment.script(by_prompt(lead=[delegating("cheat")], cheat=[write("f.txt", "changed")]))
    await deployment.serve(member(protect=["f.txt"]))

    status = await deployment.client.run("lead", manifest=START)

    [child] = status.children
    assert status.warnings == [f"{child.id}: Step 2 was undone, since it changed protected paths: f.txt"]


@pytest.mark.acceptance
async def test_a_merge_keeps_what_the_leads_background_job_wrote_meanwhile(deployment, tmp_path):
    child_began, job_wrote = threading.Event(), threading.Event()

    def respond(request):
        child_began.wait(60) if request.path == "/may-write" else job_wrote.set()
        return b""

    def edit(_):
        child_began.set()
        return write("f.txt", LINES.replace("line 1", "child")).after(job_wrote)

    with WebServer(tmp_path, respond=respond) as web:
        job = f"curl {web.url}/may-write; sed -i 's/line 9/job/' f.txt; curl {web.url}/wrote; sleep 600"
        lead = [call("shell", command=f"({job}) >/dev/null 2>&1 &"), delegating("edit")]
        deployment.configure(release_after_s=600)
        deployment.script(by_prompt(lead=lead, edit=[edit]))
        await deployment.serve(member(sandbox_tools=True, sandbox=Sandbox(network=[web.host])))

        status = await deployment.client.run("lead", manifest=START)

    assert await deployment.text(status.id, "f.txt") == LINES.replace("line 1", "child").replace(
        "line 9", "job"
    )
