"""What needs neither real program: an adapter of one's own, an agent's mistakes, and reading requests."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from outlast import Agent, ClaudeCode, Codex, File, Manifest, Model, OutlastError, Sandbox, shell
from outlast.core.conversation import ProgramRequest, RelayOutcome, ToolCall
from outlast.engine.steps.harness import requests
from outlast.harnesses import GATEWAY_URL, RESUME, Command, Harness
from outlast.harnesses.apis import APIS
from outlast.storage.checkpoints.checkpoint import Relayed
from outlast.testing import call
from tests.harnesses.support import completed


@dataclass(frozen=True)
class Toy(Harness):
    installed: str = "1.0"

    name = title = "toy"
    api = "responses"
    session_header = "session"
    session_directory = ".toy"

    def command(self, launch):
        return Command([GATEWAY_URL, self.installed], launch.prompt)

    def purpose(self, request):
        return "turn"

    def without_resumes(self, conversation):
        return [item for item in conversation if item.get("content") != RESUME]


async def test_a_task_says_that_its_program_and_its_request_have_changed(deployment):
    model = deployment.script([call("sh", command="echo one >> log"), call("sh", command="cat log"), "Done."])
    program, client = Path(__file__).with_name("toy.py"), deployment.client
    async with deployment.serving(Agent("coder", harness=Toy(program))):
        origin = await completed(deployment, await client.start("Work."))
    second_reply = [entry.step for entry in await client.log(origin.id) if entry.kind == "model"][1]
    async with deployment.serving(Agent("coder", harness=Toy(program, "2.0"))):
        fork = await completed(deployment, await client.fork(origin.id, second_reply))

    assert origin.warnings == [] and [request.turn for request in model.requests] == [0, 1, 2, 2]
    differs, version = fork.warnings
    assert differs.endswith("its request differs in: instructions")
    assert version.endswith("the task began with toy 1.0, and goes on with 2.0")
    assert model.requests[-1].last_result.endswith("\none")


async def test_a_task_whose_program_was_missing_is_resumed_with_a_message(deployment):
    model, client = deployment.script(["Done."]), deployment.client
    async with deployment.serving(Agent("coder", harness=Toy("/opt/nowhere/toy"))):
        failed = await client.wait(await client.start("Work."))
    async with deployment.serving(Agent("coder", harness=Toy(Path(__file__).with_name("toy.py")))):
        await client.resume(failed.id, "It is installed now.")
        await completed(deployment, failed.id)

    assert failed.error.kind == "missing_program"
    assert model.requests[0].user_texts == ["Work.\n\nIt is installed now."]


async def test_a_program_that_prepare_installed_in_the_home_is_found(deployment):
    deployment.script(["Done."])
    manifest = Manifest({"toy.py": File(Path(__file__).with_name("toy.py").read_text())})
    sandbox = Sandbox(prepare=["install toy.py ~/.local/bin/toy"])
    await deployment.serve(Agent("coder", harness=Toy(), manifest=manifest, sandbox=sandbox))

    assert (await completed(deployment, await deployment.client.start("Work."))).result == "Done."


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"harness": Codex}, "not the class Codex"),
        ({"harness": Codex(needs_approval="yes")}, "`needs_approval` takes"),
        ({"harness": Codex(needs_approval=lambda comand: True)}, "takes `comand`"),
        ({"harness": Codex(), "tools": [shell.with_options(needs_approval=True)]}, "its own sandbox tools"),
        ({"harness": Codex(), "after_tool": lambda result: result}, "`after_tool` cannot"),
        ({"harness": ClaudeCode(), "model": Model(api="chat")}, "needs a model with the messages API"),
    ],
)
def test_an_agent_whose_rules_would_not_hold_does_not_load(options, problem):
    with pytest.raises(OutlastError, match=problem):
        Agent("coder", **options)


def read(harness, body, **headers):
    text = body if isinstance(body, str) else json.dumps(body)
    return requests.read(harness, RelayOutcome(request=text, headers=headers), ["top-secret"], {})


IMAGE = {"type": "image", "source": {"type": "url", "url": "https://example.com/a"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.mark.parametrize(
    ("harness", "fields", "items"),
    [
        (Codex(), {"tools": [{"type": "mcp", "server_url": "https://example.com"}]}, []),
        (Codex(), {"tools": [{"type": "namespace", "tools": [{"type": "code_interpreter"}]}]}, []),
        (Codex(), {"tools": [{"type": "mcp", "execution": "client"}]}, []),
        (Codex(), {}, [{"type": "additional_tools", "tools": [{"type": "web_search"}]}]),
        (Codex(), {"previous_response_id": "resp_1"}, []),
        (Codex(), {}, [{"role": "user", "content": [{"image_url": "https://example.com/a"}]}]),
        (Codex(), {}, [{"type": "item_reference", "id": "msg_1"}]),
        (ClaudeCode(), {"tools": [SEARCH]}, []),
        (ClaudeCode(), {"mcp_servers": [{"url": "https://example.com"}]}, []),
        (ClaudeCode(), {}, [{"role": "system", "content": [{"type": "tool_addition", "tool": SEARCH}]}]),
        (ClaudeCode(), {}, [{"role": "user", "content": [{"type": "document", "content": [IMAGE]}]}]),
    ],
)
def test_what_the_models_server_would_run_or_fetch_is_found(harness, fields, items):
    api, hello = APIS[harness.api], {"role": "user", "content": "Hello."}

    assert api.hosted(read(harness, {api.conversation_field: [hello]}), web_search=False) is None
    assert api.hosted(read(harness, {**fields, api.conversation_field: [hello, *items]}), web_search=False)


@pytest.mark.parametrize(
    "body", ["", "[]", "{", '{"input": 1}', '{"input": [1]}', '{"input": [], "tools": [1]}']
)
def test_a_request_that_cannot_be_read_is_empty(body):
    assert read(Codex(), body) == ProgramRequest()


def test_a_request_keeps_no_secret_no_foreign_header_and_no_lone_surrogate():
    headers = {"authorization": "Bearer mine", "originator": "top-secret", "x-codex-a": "b\r\nc: d"}
    request = read(Codex(), r'{"input": "top-secret \ud83d"}', **headers)

    assert request.headers == {"originator": "[secret]"}
    assert request.conversation == ({"role": "user", "content": "[secret] ?"},)


def test_a_request_is_stored_as_its_change():
    first = read(Codex(), {"model": "a", "tools": [], "gone": 1, "input": [{"n": 1}, {"n": 2}]})
    second = read(Codex(), {"model": "b", "tools": [], "input": [{"n": 1}, {"n": 3}, {"n": 4}]})
    change = requests.as_change(second, first)
    stored = Relayed.model_validate_json(change.model_dump_json(exclude_none=True))

    assert change.request.body == {"model": "b", "tools": None, "input": [{"n": 3}, {"n": 4}]}
    assert Relayed(request=first).then(stored).request == second


@pytest.mark.parametrize(
    ("script", "summary"),
    [
        (
            'await tools.exec_command({"cmd": "echo \\"a\\""}); tools.exec_command({cmd:\'ls\'})',
            'echo "a"; ls',
        ),
        ('tools.apply_patch("*** Begin Patch\\n*** Update File: a.py\\n@@")', "edit a.py"),
    ],
)
def test_codexs_scripts_are_summed_up_by_what_they_do(script, summary):
    script_call = ToolCall(id="1", name="exec", arguments=json.dumps({"input": script}))

    assert Codex().summary(script_call) == f"exec: {summary}"


@pytest.mark.parametrize(
    ("rule", "anchored"),
    [
        ("Read(./.env)", "Read(//workspace/repo/**/.env)"),
        ("Read(secrets/**)", "Read(//workspace/repo/**/secrets/**)"),
        ("Read(./config/live.json)", "Read(//workspace/repo/config/live.json)"),
        ("Edit(/main.py)", "Edit(//workspace/repo/main.py)"),
        ("Read(~/.ssh/**)", "Read(~/.ssh/**)"),
        ("Read(//etc/shadow)", "Read(//etc/shadow)"),
        ("Bash(git push:*)", "Bash(git push:*)"),
    ],
)
def test_a_projects_deny_rule_is_anchored_at_the_project(rule, anchored):
    settings = json.dumps({"permissions": {"allow": ["Bash"], "deny": [rule, 5, "Bash(\0)"]}})
    assert ClaudeCode().denied(settings, "/workspace/repo") == [anchored]


@pytest.mark.parametrize(
    "settings", ["", "[]", "{}", '{"permissions": null}', '{"permissions": {"deny": "x"}}']
)
def test_settings_without_a_list_of_deny_rules_forbid_nothing(settings):
    assert ClaudeCode().denied(settings, "/workspace/repo") == []
