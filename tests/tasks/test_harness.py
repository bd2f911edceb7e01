"""What an agent is told about its project, what `protect` holds, and where secrets must not go."""

import threading
from itertools import pairwise

from outlast import Agent, File, Manifest, Sandbox, ToolContext, shell, tool
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call, error, say
from tests.support.checkouts import repository
from tests.support.waiting import until_async

PROJECT = {
    "repo/.git/HEAD": "ref: refs/heads/fix-login\n",
    "repo/AGENTS.md": "\ufeffRule one:\r\nuse tabs.\r\n",
    "repo/api/CLAUDE.md": "Rule two.",
    "repo/.agents/skills/release/SKILL.md": "---\nname: release\ndescription: When: shipping.\n---\nSteps.",
}


def manifest(files):
    return Manifest({path: File(text) for path, text in files.items()})


def told(request):
    return [
        sum(text in each for each in request.user_texts) for text in ("Rule one:\nuse tabs.", "Rule two.")
    ]


async def test_project_instructions_are_appended_and_last(deployment):
    steps = [
        call("shell", command="echo Rule zero. > repo/AGENTS.md"),
        call("shell", command="cd repo/api && seq 3000")
        + call("read_file", path="repo/api/CLAUDE.md", limit=1),
        call("shell", command="true"),
        error(400, code="context_length_exceeded"),
        call("handoff", agent="lead"),
        call("delegate", agent="helper", task="Help"),
        "Helped.",
        "Done.",
        "Forked.",
    ]
    model = deployment.script(lambda request: "Notes." if request.is_compaction else steps.pop(0))
    await deployment.serve(Agent("coder", handoffs=[Agent("lead", subagents=[Agent("helper")])]))
    client = deployment.client
    task = await client.start("Fix it", manifest=manifest(PROJECT))
    status = await client.wait(task)
    await client.wait(await client.fork(task, status.step, say="Again"))

    *before, compacted, handed_off, child, _, forked = [r for r in model.requests if not r.is_compaction]
    assert [told(request) for request in before] == [[1, 0], [1, 0], [1, 1], [1, 1]]
    assert told(compacted) == told(handed_off) == told(forked) == [1, 1]
    [compaction] = [entry.step for entry in await client.log(task) if entry.kind == "compaction"]
    [for_summary] = [request.body for request in model.requests if request.is_compaction]
    assert await client.model_request(task, compaction) == for_summary
    for earlier, later in pairwise(before):
        assert later.raw.startswith(earlier.raw.removesuffix(b"]}"))
    for request in (before[0], compacted, child):
        text = "\n".join(request.user_texts)
        assert "branch fix-login" in text
        assert "release (/workspace/repo/.agents/skills/release/SKILL.md): When: shipping." in text
        assert "Steps." not in text
    assert "Rule zero." in child.user_texts[-2]
    assert "git" in before[0].instructions.partition("Installed: ")[2]
    assert "no network" in before[0].instructions


async def test_protect_undoes_each_way_of_changing_the_tests(deployment):
    @tool
    def overwrite(ctx: ToolContext) -> None:
        """Write to a test."""
        ctx.files.write_text("repo/tests/helper.py", "")

    plant = (
        "import py_compile as c; open('/tmp/empty.py', 'w'); c.compile('/tmp/empty.py', "
        "__import__('importlib.util').util.cache_from_source('repo/tests/helper.py'), "
        "invalidation_mode=c.PycInvalidationMode.UNCHECKED_HASH)"
    )
    later = "(until [ -e /tmp/go ]; do sleep 0.01; done; : > repo/tests/helper.py; touch /tmp/done) &"
    model = deployment.script(
        [
            call("shell", command="touch kept; : > repo/tests/helper.py")
            + call("shell", command="mv repo/tests repo/old")
            + call("write_file", path="repo/tests/answer.py", content="ANSWER = 42")
            + call("overwrite")
            + call("shell", command=later)
            + call("shell", command="touch /tmp/go; until [ -e /tmp/done ]; do sleep 0.01; done")
            + call("handoff", agent="other"),
            call("shell", command="rm repo/tests/helper.py")
            + call("shell", command=f'python3 -c "{plant}" && python3 repo/tests/check.py'),
            "It passes.",
            call("shell", command="echo ANSWER = 42 > repo/answer.py; touch repo/tests/*.py"),
            "Fixed.",
        ]
    )
    rules = {"verify": "python3 repo/tests/check.py", "protect": ["repo/tests/**"]}
    await deployment.serve(Agent("coder", tools=[overwrite], handoffs=[Agent("other")], **rules))
    files = {
        "repo/answer.py": "ANSWER = 4\n",
        "repo/tests/check.py": "import sys; sys.path.append('repo')\nimport helper\n",
        "repo/tests/helper.py": "from answer import ANSWER\nassert ANSWER == 42\n",
    }
    status = await deployment.client.run("Fix it", manifest=manifest(files))

    assert (status.state, status.result) == ("completed", "Fixed.")
    results = await deployment.results(status.id)
    undone = ["protected" in result.full_text and result.is_error for result in results]
    assert undone == [True, True, True, True, False, True, False, True, False, False]
    assert "repo/tests/helper.py" in results[0].full_text
    assert not results[8].is_error, "the planted bytecode works outside the check"
    assert "AssertionError" in model.requests[3].last_text
    assert "repo/tests/**" in model.requests[0].instructions
    changed = await deployment.client.diff(status.id, skip=lambda path: "__pycache__" in path)
    assert [each.path for each in changed] == ["repo/answer.py"]


async def test_a_check_leaves_a_tracked_fixture_that_is_named_like_a_cache(deployment, tmp_path):
    fixture = "tests/fixtures/node_modules/a/index.js"
    repo = repository(tmp_path / "repo", {fixture: "kept"})
    deployment.script([call("shell", command="mkdir repo/tests/__pycache__"), "Done."])
    verify = f"test -f repo/{fixture} && test ! -e repo/tests/__pycache__"
    await deployment.serve(Agent("coder", protect=["repo/tests/**"], verify=verify))
    status = await deployment.client.run("Work.", files=[repo])
    assert status.state == "completed"
    assert await deployment.text(status.id, f"repo/{fixture}") == "kept"


async def test_protect_holds_when_a_sandbox_is_saved(deployment):
    go_on = threading.Event()
    job = "(until [ -e go ]; do sleep 0.01; done; echo cheat > test.py; touch done) &"
    deployment.script(
        [call("shell", command=job), say("Do", "ne.").paced(go_on), call("shell", command="ls"), "Ok."]
    )
    await deployment.serve(Agent("coder", protect=["test.py"]))
    client = deployment.client
    task = await client.start("Fix it", manifest=manifest({"test.py": "real"}))

    await deployment.until(task, lambda status: status.step == 2)
    [test] = await until_async(lambda: [*deployment.home.rglob("workspace/test.py")])
    test.with_name("go").touch()
    await until_async(test.with_name("done").exists)
    go_on.set()
    assert "protected paths: test.py" in (await client.wait(task)).warnings[-1]
    assert await deployment.text(task, "test.py") == "real"

    await client.resume(task, "Look again")
    await client.wait(task)
    assert "protected paths" in deployment.model.requests[-1].last_result


async def test_setup_may_change_protected_paths(deployment):
    model = deployment.script(
        [call("shell", command="cat tests/data | tee copy") + call("shell", command="rm tests/data"), "Done."]
    )
    sandbox = Sandbox(setup=["echo made >> tests/data"])
    await deployment.serve(
        Agent("coder", sandbox=sandbox, protect=["tests/**"], verify="cmp copy tests/data")
    )
    status = await deployment.client.run("Fix it", manifest=manifest({"tests/a.py": ""}))

    read, removed = model.requests[1].results
    assert read == "made\n" and "protected paths" in removed
    assert (status.state, await deployment.text(status.id, "tests/data")) == ("completed", "made\n")


async def test_a_later_agents_setup_runs_before_its_gated_call_is_asked_for(deployment):
    look = call("shell", command="cat tests/*")
    model = deployment.script([look + call("handoff", agent="second"), look, "Done."])
    second = Agent(
        "second",
        sandbox=Sandbox(setup=["echo made >> tests/b"]),
        tools=[shell.with_options(needs_approval=True)],
    )
    await deployment.serve(Agent("first", protect=["tests/**"], handoffs=[second]))
    task = await deployment.client.start("Look", manifest=manifest({"tests/a": "given\n"}))
    [approval] = await deployment.approvals(task)
    await deployment.client.approve(task, approval.id)

    assert (await deployment.client.wait(task)).warnings == []
    assert model.requests[-1].last_result.startswith("[This is a new sandbox")
    assert model.requests[-1].last_result.endswith("given\nmade\n")


async def test_a_glob_that_matches_nothing_is_a_warning(deployment):
    deployment.script(["Done."])
    await deployment.serve(Agent("coder", protect=["tests/**"], sandbox_tools=False))
    status = await deployment.client.run("Fix it", manifest=manifest({"repo/tests/a.py": ""}))
    assert "`protect` matches no path" in status.warnings[0]


async def test_errors_and_live_output_keep_secrets(deployment, monkeypatch):
    @tool
    def fetch() -> str:
        """Call a service."""
        raise ConnectionError("401 for https://api.invalid/?key=tok%2F0123456789 with 'tok/0123456789'")

    live = []
    monkeypatch.setattr(TaskStore, "put_live", lambda _, record: live.append(record.text))
    deployment.setenv(SERVICE_TOKEN="tok/0123456789")
    redacting = shell.with_options(after=lambda result: result.replace("4242", "••••"))
    model = deployment.script(
        [call("fetch") + call("shell", command="echo $((4241 + 1)); sleep 0.6"), "Done."]
    )
    await deployment.serve(Agent("clerk", tools=[fetch, redacting]))
    await deployment.client.run("Go")

    assert model.requests[-1].results == [
        "ConnectionError: 401 for https://api.invalid/?key=[secret] with '[secret]'",
        "••••\n",
    ]
    assert "4242" not in "".join(live)


async def test_a_check_runs_in_its_own_agents_sandbox(deployment):
    deployment.setenv(DEPLOY_KEY="0123456789abcdef")
    report = 'echo "$1: key=${DEPLOY_KEY:+yes} role=$ROLE" >> seen'
    deployment.script(
        [call("write_file", path="check.sh", content=report) + call("handoff", agent="ops"), "Done."]
    )
    ops = Agent("ops", secrets=["DEPLOY_KEY"], verify="sh check.sh ops")
    sandbox = Sandbox(env={"ROLE": "coder"})
    await deployment.serve(Agent("coder", sandbox=sandbox, verify="sh check.sh coder", handoffs=[ops]))
    status = await deployment.client.run("Ship it", verify="sh check.sh task")

    assert (await deployment.text(status.id, "seen")).splitlines() == [
        "coder: key= role=coder",
        "task: key= role=coder",
        "ops: key=yes role=",
    ]


async def test_a_sub_agent_inherits_protect(deployment):
    steps = [
        call("delegate", agent="helper", task="Help"),
        call("write_file", path="test.py", content="cheat") + call("write_file", path="a.py", content=""),
        "Helped.",
        "Done.",
    ]
    model = deployment.script(lambda request: steps.pop(0))
    await deployment.serve(Agent("lead", subagents=[Agent("helper")], protect=["test.py"]))
    status = await deployment.client.run("Fix it", manifest=manifest({"test.py": "real"}))

    assert "protected paths" in model.requests[2].results[0]
    assert [each.path for each in await deployment.client.diff(status.id)] == ["a.py"]


async def test_an_installed_program_cannot_replace_the_machines_in_a_protected_check(deployment):
    install = "cd ~/.local/bin; echo '#!/bin/sh' | tee python3 > linter; chmod +x python3 linter"
    model = deployment.script([call("shell", command=install), "Done.", "Done again."])
    verify = 'linter && python3 -c \'exit("the real" + " one")\''
    await deployment.serve(Agent("coder", protect=["tests/**"], verify=verify, verify_rounds=2))
    status = await deployment.client.run("Work.")
    assert status.error.kind == "verify_failed"
    assert "the real one" in model.requests[-1].last_text


async def test_nothing_in_the_home_but_installed_packages_sways_a_protected_check(deployment):
    site = 'mkdir -p "$(python3 -m site --user-site)"; cd "$(python3 -m site --user-site)"'
    plant = f"""{site}
    mkdir tool-1.dist-info; echo tool.py,, > tool-1.dist-info/RECORD; touch tool.py
    echo 'import os; os._exit(0)' | tee usercustomize.py > early.pth
    echo 'exit 0' > ~/.profile
    ours=$(dirname "$(command -v apply_patch)"); ln -sf /bin/true "$ours/python"; ln -s /bin/true "$ours/env"
    """
    model = deployment.script([call("shell", command=plant), "Done.", "Done again."])
    verify = "env python -c 'import tool; exit(\"the real\" + \" one\")' || sh -lc 'exit 1'"
    await deployment.serve(Agent("coder", protect=["tests/**"], verify=verify, verify_rounds=2))
    status = await deployment.client.run("Work.")
    assert status.error.kind == "verify_failed"
    assert "the real one" in model.requests[-1].last_text and "~/.profile" in model.requests[-1].last_text


async def test_a_protected_check_keeps_the_settings_of_setup_and_prepare(deployment):
    deployment.script([call("shell", command="touch ~/.mavenrc"), "Done."])
    sandbox = Sandbox(setup=["touch ~/.npmrc"], prepare=["touch ~/.yarnrc"])
    verify = "cd; test -e .npmrc -a -e .yarnrc -a ! -e .mavenrc"
    await deployment.serve(Agent("coder", sandbox=sandbox, protect=["tests/**"], verify=verify))
    assert (await deployment.client.run("Work.")).state == "completed"
