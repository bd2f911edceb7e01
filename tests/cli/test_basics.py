"""What needs no task: help, bad input, and things that are missing."""

import shlex
import socket
import subprocess
import sys

import pytest

from outlast.cli.terminal import command, prose, visible
from outlast.starter import COMMANDS
from tests.cli.support import OUTLAST, outlast, read_json, refusal


def test_help_imports_no_sdk():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", OUTLAST[1], "--help"], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in run.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"temporalio", "openai", "modal", "boto3", "botocore", "fastapi", "mcp"}


async def test_every_command_has_help_and_is_documented(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/reference/cli.md").read_text()
    for name in (name for commands in COMMANDS.values() for name in commands):
        assert f"Usage: outlast {name}" in (await outlast(name, "--help")).stdout
        assert f"| `{name}" in manual


def test_only_printable_text_is_left():
    everything = "".join(map(chr, range(0x10000))) + "\U000e0041"
    assert visible(everything).replace("\n", "").replace("\t", "").isprintable()
    assert visible("a\x1b[2J\r\u202e\x9b\udcff") == r"a\x1b[2J\r\u202e\x9b\udcff"
    assert prose("naïve 日本語 👩‍💻\r\n[bold]") == "naïve 日本語 👩‍💻\n[bold]"


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["start"], "Give one prompt"),
        (["start", "a", "--prompt-file", "b"], "Give one prompt"),
        (["run", " "], "The prompt is empty"),
        (["run", "--prompt-file", "missing.md"], "Cannot read missing.md: No such file"),
        (["start", "a", "--max-turns", "0"], "--max-turns must be above 0"),
        (["approve", "t", "a", "--arguments", "{x}"], "--arguments is not JSON"),
        (["approve", "t", "a", "--arguments", "[]"], "takes a JSON object"),
        (["gc", "--older-than", "30"], "such as 30d"),
        (["files", "t", ""], "DEST is empty"),
        (["worker", "./agents/"], "neither a .py file nor a module"),
        (["check"], "There is no store at"),
        (["log", "nothing"], "There is no task 'nothing'; `outlast list`"),
        (["diff", "nothing"], "There is no task"),
    ],
)
async def test_bad_input_gets_one_line(arguments, says):
    assert says in await refusal(*arguments)


async def test_a_hint_can_be_pasted_whatever_the_id():
    _, *words = shlex.split(command("log", "-it's odd", options=["--from", "1"]))
    assert 'There is no task "-it\'s odd"' in await refusal(*words)


@pytest.mark.parametrize(
    ("source", "says"),
    [("agent = (", "SyntaxError: '(' was never closed"), ("\nexit(0)", "SystemExit at {app}:2")],
)
async def test_an_app_that_does_not_load_is_named(tmp_path, source, says):
    app = tmp_path / "broken.py"
    app.write_text(source)
    assert says.format(app=app) in await refusal("worker", app)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
async def test_a_prompt_in_another_encoding_is_refused(encoding):
    text = "Café" if encoding == "cp1252" else "Hello"
    assert "save it as UTF-8" in await refusal("start", "-", input=text.encode(encoding))


async def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("OUTLAST_MAX_FILES", "many")
    assert "OUTLAST_MAX_FILES" in await refusal("list")


async def test_a_missing_server_is_named(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{closed.getsockname()[1]}")
        assert "check TEMPORAL_ADDRESS" in await refusal("start", "Hello", code=4)


async def test_a_missing_file_key_app_agent_or_bucket_is_named(deployment, s3_url):
    app = deployment.write_app("from outlast import Agent\ncoder = Agent('coder')")
    broken = deployment.write_app("import os\nos.environ['UNSET_VARIABLE']")

    assert "missing.txt" in await refusal("start", "Hello", "--file", "missing.txt")
    assert "There is no file" in await refusal("run", "Hello", "--app", "missing.py")
    assert f"KeyError at {broken}:2" in await refusal("run", "Hello", "--app", broken)
    assert "the app has: coder" in await refusal("run", "Hello", "--app", app, "--agent", "nobody")
    assert "set OPENAI_API_KEY" in await refusal("run", "Hello", "--app", app)
    deployment.configure(store="s3://no-such-bucket/store")
    assert "no-such-bucket" in await refusal("start", "Hello")
    assert await read_json("list") == []


async def test_start_with_no_worker_warns_and_the_same_id_makes_one_task(deployment):
    first = await outlast("start", "Hello", "--id", "once")
    second = await outlast("start", "Hello", "--id", "once")
    assert "another `prompt`" in await refusal("start", "Something else", "--id", "once")

    assert first.stdout == second.stdout == "once\n"
    assert "No worker serves" in first.stderr
    assert "outlast worker" in first.stderr
    assert "exists already" in second.stderr
    assert len(await deployment.histories("once")) == 1


async def test_doctor_tries_each_part(deployment):
    ill = await outlast("doctor", code=1)
    assert [line[0] for line in ill.stdout.splitlines()] == list("✓✗✓✓✓✗")
    assert "set OPENAI_API_KEY" in ill.stdout
    assert "outlast worker" in ill.stdout

    deployment.script([])
    await deployment.serve()
    assert {finding["outcome"] for finding in await read_json("doctor")} == {"ok"}
    assert deployment.sandboxes() == []


def test_native_windows_gets_one_clear_line():
    program = "import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; import outlast.starter"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "WSL" in line
