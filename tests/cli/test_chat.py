"""`chat`, in a real terminal that tmux draws."""

import os
import re
import shlex
import subprocess
import tempfile
import threading

import pytest

from outlast import Agent, ask_user
from outlast.testing import call, say
from tests.cli.support import OUTLAST, WAIT_S, AtTerminal, outlast, read_json, refusal
from tests.cli.test_embedded import script as script
from tests.cli.test_tasks import HOSTILE, deploy
from tests.harnesses.conftest import harness as harness
from tests.harnesses.conftest import programs as programs
from tests.support.skips import require
from tests.support.waiting import until_async
from tests.support.web_server import WebServer

IDLE = "Say what to do, or /help"
CART = "TAX = 1\n\n\n\nprice = 2\n"


class Window:
    """A tmux server of its own, with one window that runs `outlast chat`."""

    def __init__(self, directory, *arguments, columns=100):
        require("tmux")
        self._sockets = tempfile.TemporaryDirectory()  # A socket's path must be short.
        command = f"{shlex.join([*OUTLAST, 'chat', *arguments])}; echo exited with $?; read _"
        self._tmux("new-session", "-d", "-x", columns, "-y", 40, "-c", directory, "sh", "-c", command)

    def _tmux(self, *arguments, input=None):
        command = ["tmux", "-u", "-f", os.devnull, "-S", f"{self._sockets.name}/s", *map(str, arguments)]
        env = os.environ | {"LC_ALL": "C.UTF-8"}
        for name in ("COLUMNS", "LINES"):
            env.pop(name, None)
        return subprocess.run(command, env=env, input=input, capture_output=True, check=True).stdout.decode()

    @property
    def text(self):
        """The screen, and all that has scrolled off it."""
        return self._tmux("capture-pane", "-p", "-S", "-").rstrip()

    async def shows(self, *texts):
        """Waits until the window has these texts, in this order."""

        pattern = re.compile(".*?".join(map(re.escape, texts)))
        await until_async(lambda: pattern.search(" ".join(self.text.split())), WAIT_S, every=0.1)

    def press(self, *keys):
        self._tmux("send-keys", *keys)

    def type(self, text):
        self._tmux("send-keys", "-l", text)

    def enter(self, text):
        self.type(f"{text}\r")

    def paste(self, text):
        self._tmux("load-buffer", "-", input=text.encode())
        self._tmux("paste-buffer", "-p")

    def resize(self, columns):
        self._tmux("resize-window", "-x", columns)

    async def leave(self):
        self.press("C-d")
        await self.shows("exited with 0")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.text[-6000:])
        self._tmux("kill-server")
        self._sockets.cleanup()


@pytest.fixture
def shop(tmp_path):
    shop = tmp_path / "shop"
    (shop / "src").mkdir(parents=True)
    (shop / "cart.py").write_text(CART)
    subprocess.run(["git", "init", "-q"], cwd=shop, check=True)
    return shop


def shell(command):
    return call("shell", command=command)


def said(request):
    """The prompt is followed by what Outlast says about the files."""
    return request.last_text if request.turn else request.user_texts[0]


async def test_it_needs_a_terminal_and_a_project(tmp_path):
    assert "use `outlast run`" in await refusal("chat")
    with AtTerminal("chat", cwd=tmp_path, env=os.environ | {"HOME": str(tmp_path)}) as terminal:
        assert await terminal.exit_code() == 2
    assert "your whole home" in terminal.text


@pytest.mark.acceptance
async def test_turns_carry_edits_both_ways_and_can_be_rewound(deployment, shop, task):
    def script(request):
        if said(request).endswith("Raise the price"):
            return shell("sed -i 's/= 2/= 3/' shop/cart.py; git -C shop add cart.py")
        if said(request).endswith("Add notes"):
            return shell("cp shop/cart.py shop/notes")
        return shell("ls shop; cat shop/cart.py") if said(request).endswith("Look") else "It is **done**."

    model = deployment.script(script)
    await deployment.serve()
    with Window(shop / "src", "--id", task) as window:
        await window.shows(f"on a copy of {shop}", IDLE)
        window.enter("/diff")
        await window.shows("There is no task yet")
        window.enter("Raise the price")
        await window.shows(
            "modified shop/cart.py +1 -1", "5 │ +price = 3", "• It is done.", "1 file to apply"
        )
        assert (shop / "cart.py").read_text() == CART

        (shop / "cart.py").write_text(CART.replace("1", "7"))
        window.enter("Add notes")
        await window.shows("with changes to shop/cart.py", "added shop/notes", "+TAX = 7", "2 files to apply")
        window.enter("/diff")
        await window.shows("/diff modified shop/cart.py +1 -1", "added shop/notes")
        window.enter("/apply")
        await window.shows("Applied to 2 files")
        assert (shop / "cart.py").read_text() == (shop / "notes").read_text() == "TAX = 7\n\n\n\nprice = 3\n"
        window.enter("/undo")
        await window.shows("taken back")
        assert (shop / "cart.py").read_text() == CART.replace("1", "7") and not (shop / "notes").exists()

        for command in ("/apply", "/cost", "/app", "/rewind", "/rewind 3", "/rewind 2"):
            window.enter(command)
        await window.shows(
            "4 turns", "no command /app", "2. Add notes", "from 1 to 2", "/apply takes", "Add notes"
        )
        window.press("C-c")
        window.enter("/apply")
        await window.shows("removed notes Applied to 1 file")
        window.type("Lo")
        await window.shows("Applied to 1 file", "Lo")
    await until_async(
        lambda: any('"Lo"' in file.read_text() for file in deployment.home.glob("chats/*.json"))
    )

    (shop / "later").touch()
    with Window(shop, "--continue") as window:
        await window.shows(f"Back in {task}", "Raise the price", "It is done.", " Lo")
        assert "Add notes" not in window.text
        window.enter("ok")
        await window.shows(f"forked from {task}", "It is done.", IDLE)
        await window.leave()
        assert "nothing is running" in window.text
    assert " ".join(model.requests[-1].last_result.split()).endswith(" cart.py later src TAX = 7 price = 3")
    assert "Add notes" not in model.requests[-1].raw.decode()
    assert await deployment.text(task, "shop/notes")


@pytest.mark.acceptance
async def test_steering_pasting_and_interrupting_in_a_narrow_window(deployment, shop, task):
    go_on, never = threading.Event(), threading.Event()
    model = deployment.script(
        lambda request: {
            "Start": say("Thinking", " aloud.").paced(go_on) + shell("true"),
            "日本語": shell("echo half > shop/work; echo started; sleep 600"),
            "Ponder": say("Pondering", ".").paced(never),
        }.get(said(request).split()[-1], f"Stopped. {HOSTILE}")
    )
    await deployment.serve()
    pasted = "Mind this:\n/apply\n\n  y\n日本語"
    with Window(shop, "Start", "--id", task) as window:
        await window.shows("Thinking")
        window.paste(pasted)
        window.resize(32)
        await window.shows("Mind this: /apply y 日本語")
        assert not await deployment.client.pending(task)
        window.enter("")
        await until_async(lambda: deployment.client.pending(task))
        window.type("half a thought")
        go_on.set()

        await window.shows("│ started", "half a thought")
        assert model.requests[-1].last_text.endswith(pasted)
        window.press("Escape")
        await window.shows("a person interrupted", "+half", "Interrupted", "half a thought")

        window.press("C-c")
        for times in (1, 2):  # Both questions have one id, since no reply comes between them.
            window.enter("Ponder")
            await window.shows(*["Ponder "] * times, "• Pondering")
            window.press("Escape")
            await window.shows(*["Interrupted"] * (times + 1), "Say what to do, or press")
        window.enter("Ponder")
        await window.shows(*["Ponder "] * 3, "• Pondering")
        window.press("Escape")
        await until_async(lambda: "interrupting" in window.text or window.text.count("Interrupted") == 4)
        window.enter("Enough")  # This may be sent before the task's question shows.
        await window.shows(r"Stopped.", r"\x1b", "to apply")
        await window.leave()
    assert await deployment.text(task, "shop/work") == "half\n"


@pytest.mark.acceptance
async def test_a_warning_shows_once_and_an_empty_new_chat_replaces_no_other(deployment, shop, task):
    deployment.script(["First.", "Second."])
    await deployment.serve(Agent("coder", protect=["absent"]))
    with Window(shop, "Start", "--id", task) as window:
        await window.shows("• First.", IDLE)
        window.enter("Again")
        await window.shows("• Second.", IDLE)
        window.enter("/new")
        await window.shows("starts a new task")
        await window.leave()
        assert window.text.count("matches no path") == 1
    with Window(shop, "--continue") as window:
        await window.shows(f"Back in {task}", "• Second.", IDLE)
        await window.leave()


@pytest.mark.acceptance
async def test_a_message_that_was_not_read_stays_on_the_screen_after_a_rewind(deployment, shop):
    deployment.script([shell("echo started; sleep 600")])
    await deployment.serve()
    with Window(shop, "Start") as window:
        await window.shows("│ started")
        window.enter("Mind the tax")
        window.enter("/rewind 1")
        await window.shows("The agent did not read: Mind the tax", "Back to before turn 1", "Start")
        window.press("C-c")
        await window.leave()


@pytest.mark.acceptance
async def test_approvals_reviews_and_questions_take_a_key(deployment, shop, task):
    go_on = threading.Event()
    model = deployment.script(
        [
            say("Wait", ".").paced(go_on) + call("deploy", target="prod") + call("deploy", target="test"),
            shell("echo loose > shop/cart.py"),
            call("ask_user", question="Which?", choices=["Redis", "Postgres"]),
            call("deploy", target="last"),
            "Done.",
        ]
    )
    await deployment.serve(Agent("coder", tools=[deploy, ask_user], review=["shop/cart.py"]))
    with Window(shop, "Ship it", "--id", task) as window:
        await window.shows("Wait")
        window.type("ma")
        go_on.set()
        await window.shows("target: prod", "Send or clear your text")
        window.type("ny")
        await window.shows("many")
        window.press("C-c")
        for sentence in ("you should not", "No, never"):  # Their first letters are keys of the menu.
            await window.shows("target: prod", "y approve n refuse")
            window.type(sentence)
            await window.shows("Send or clear your text", sentence)
            window.press("C-c")
        await window.shows("target: prod", "y approve n refuse")
        window.type("n")
        await window.shows("Why not?")
        window.paste("log " * 1001)
        window.enter("")
        await window.shows("A reason can have 4,000 characters", "log log")
        window.press("C-c")
        window.enter("wrong place")
        await window.shows("target: test", "y approve")
        window.enter("Yes")
        await window.shows("asks to keep a change", "+loose", "y keep it")
        window.enter("y")
        await window.shows("2. Postgres", "Press a number")
        window.type("1 or 2")
        await window.shows("2. Postgres", "1 or 2")
        window.press("C-c")
        await window.shows("2. Postgres", "Press a number")
        window.type("2")
        await window.shows("target: last", "y approve")
        await window.leave()
        assert "waits for you" in window.text
    with Window(shop, "--continue") as window:
        await window.shows("target: last", "y approve")
        window.press("Escape")
        await window.shows("Interrupted", "press Enter")
        window.enter("")
        await window.shows("• Done.")
    refused, shipped, _, answer, withdrawn = model.requests[-1].results
    assert "wrong place" in refused and "shipped to test" in shipped and answer.endswith("Postgres")
    assert "Not run" in withdrawn
    assert await deployment.text(task, "shop/cart.py") == "loose\n"


@pytest.mark.acceptance
async def test_with_nothing_running_a_task_waits_for_the_persons_return(script, shop):
    ask = call("request_network", hosts=["index.example"], reason="Install")
    script([ask, ask, shell("echo started; sleep 600"), "Stopped."])
    with Window(shop, "--continue") as window:
        await window.shows("There has been no chat", "exited with 2")
    with Window(shop, "Build") as window:
        await window.shows("a always, for this directory")
        window.type("a")
        await window.shows("Always allowed for this directory.", "│ started")
        await window.leave()
        await window.shows("takes no further step until you return", "outlast chat --continue")
    assert await read_json("hosts") == {str(shop): ["index.example"]}
    with Window(shop, "--continue") as window:
        await window.shows("Build", "│ started")
        window.enter("Never mind")
        window.press("Escape")
        await window.shows("a person interrupted", "Never mind", "• Stopped.", IDLE)
        await window.leave()


@pytest.mark.acceptance
async def test_a_new_task_has_the_hosts_that_are_allowed_by_then(script, shop, tmp_path):
    with WebServer(tmp_path, address="index.localhost") as index:
        ask = call("request_network", hosts=[index.host], reason="Install")
        fetch = shell(f"curl -sf -o /dev/null http://{index.host}/ && echo reached || echo shut out")
        script(lambda request: "Done." if request.turn else ask if said(request).endswith("Ask") else fetch)
        with Window(shop, "Ask") as window:
            await window.shows("a always, for this directory")
            window.type("a")
            await window.shows("• Done.", IDLE)
            window.enter("/new")
            window.enter("Fetch")
            await window.shows("Fetch", "│ reached", "• Done.", IDLE)
            await outlast("hosts", shop, "--withdraw", index.host)
            window.enter("/new")
            window.enter("Again")
            await window.shows("Again", "│ shut out", "• Done.", IDLE)
            await window.leave()


@pytest.mark.acceptance
async def test_a_harness_is_steered_in_the_same_way(deployment, harness, shop, task):
    model = deployment.script(
        [
            shell("echo made > shop/new"),
            shell("touch /var/tmp/begun; sleep 600"),
            shell("cat shop/mine"),
            "All **done**.",
        ]
    )
    await deployment.serve(Agent("coder", harness=harness()))
    with Window(shop, "Work", "--id", task, columns=60) as window:
        await window.shows("added shop/new", "+made")
        await until_async(lambda: [*deployment.home.glob("sandboxes/*/var-tmp/begun")], WAIT_S)
        window.press("Escape")
        await window.shows("Interrupted")
        (shop / "mine").write_text("my own edit")
        window.enter("Read mine")
        await window.shows("Read mine", "my own edit", "• All done.", "1 file to apply")
        window.enter("/apply")
        await window.shows("Applied to 1 file")
        await window.leave()
    assert (shop / "new").read_text() == "made\n"
    assert "Read mine" in "\n".join(model.requests[-1].user_texts)
