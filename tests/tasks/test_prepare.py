"""`prepare` runs once for its key, and every later task takes the result from the store."""

import asyncio
import contextlib
import re
import subprocess
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest

from outlast import Agent, Sandbox
from outlast.client.maintenance import check, gc
from outlast.engine.sandboxes import environments
from outlast.engine.sandboxes.recipe import default_inputs
from outlast.manifests import Local, Manifest
from outlast.storage.checkpoints.environments import ENVIRONMENTS, Builds
from outlast.storage.snapshots.objects import SHARED
from outlast.testing import call
from tests.support.waiting import until_async
from tests.tasks.support import new_id

INSTALL = """
mkdir shop/node_modules && cd shop/node_modules
head -c 300000 /dev/urandom > package && ln -s package link
echo "build-$(md5sum < package | cut -c1-8)" | tee id ~/id
"""
SHOW = "cat shop/node_modules/id ~/id; test -f shop/node_modules/link"


@pytest.fixture
def shop(tmp_path):
    (root := tmp_path / "shop").mkdir()
    (root / "package-lock.json").write_text("1")
    (root / "main.js").write_text("1")
    return root


@pytest.fixture
def serve(deployment):
    """A task's prompt is its command, and its answer is the result. `delegate` and `hand off` pass it on."""

    def script(request):
        verb, _, rest = request.prompt.partition(": ")
        if request.turn == 0 and verb == "delegate":
            return call("delegate", agent="coder", task=rest)
        if request.turn == 0 and verb == "hand off":
            return call("handoff", agent="coder")
        if request.turn == (verb == "hand off"):
            return call("shell", command=rest or verb)
        return request.last_result

    async def serve(*others, secrets=(), manifest=None, **options):
        sandbox = Sandbox(**{"prepare": [INSTALL], **options})
        deployment.script(script)
        await deployment.serve(Agent("coder", sandbox=sandbox, secrets=secrets, manifest=manifest), *others)

    return serve


async def build_of(deployment, prompt=SHOW, **options):
    """The build whose files the task found, both in its workspace and in its home."""
    status = await deployment.client.run(prompt, **options)
    found = re.findall(r"(?m)^build-[0-9a-f]{8}$", str(status.result))
    assert len(found) == 2 and found[0] == found[1] and "exit code" not in status.result, status
    return found[0]


async def in_a_follow_up(deployment, task, command):
    """The command's result in a new sandbox, for a task that has run one command and answered."""
    deployment.script(
        lambda request: call("shell", command=command) if request.turn == 2 else request.last_result
    )
    await deployment.client.resume(task, "Look again.")
    return (await deployment.client.wait(task)).result


def builds(deployment):
    store = deployment.client.store
    return [build for key in store.folders(ENVIRONMENTS) for build in Builds(store, key).all()]


async def test_tasks_share_one_build_until_an_input_or_the_source_changes(deployment, serve, shop, tmp_path):
    await serve(Agent("lead", subagents=["coder"]), setup=["test -f shop/node_modules/id"])
    options = {"files": [shop], "agent": "coder"}
    [first] = set(await asyncio.gather(*(build_of(deployment, **options) for _ in range(3))))
    assert len(builds(deployment)) == 1

    (shop / "main.js").write_text("2")
    assert (
        await build_of(deployment, f"{SHOW}; echo mine | tee shop/node_modules/id ~/id", **options) == first
    )
    assert await build_of(deployment, f"delegate: {SHOW}", files=[shop], agent="lead") == first
    (shop / "package-lock.json").write_text("2")
    second = await build_of(deployment, **options)
    (tmp_path / "other").mkdir()
    elsewhere = await build_of(deployment, files=[shop.rename(tmp_path / "other/shop")], agent="coder")
    assert len({first, second, elsewhere}) == 3
    assert (await check(deployment.client)).problems == []


async def test_setup_finds_what_was_prepared_in_the_home_and_never_the_models_changes(deployment, serve):
    await serve(prepare=["mkdir ~/tool; echo built | tee ~/tool/a ~/tool/b"], setup=["cat ~/tool/* > ~/seen"])
    show = "cat ~/seen ~/tool/*"
    task = await deployment.client.run(f"echo mine > ~/tool/a; rm ~/tool/b; {show}")
    assert task.result.endswith("built\nbuilt\nmine\n")

    assert "built\nbuilt\nmine\n" in await in_a_follow_up(deployment, task.id, show)
    assert (await check(deployment.client)).problems == []


async def test_what_a_tool_installs_in_the_cache_is_kept_without_its_downloads(deployment, serve):
    venv = "~/.cache/pypoetry/virtualenvs/shop"
    install = (
        f"mkdir -p {venv} ~/.cache/pip ~/.cache/pypoetry/cache; echo built | tee {venv}/a ~/.cache/pip/b"
    )
    await serve(prepare=[install])
    show = f"cat {venv}/*; ls ~/.cache ~/.cache/pypoetry/ | grep -c 'pip\\|^cache'"
    task = await deployment.client.run(f"echo added > {venv}/c; {show}; true")
    assert task.result.endswith("built\nadded\n0\n")

    assert "built\nadded\n0\n" in await in_a_follow_up(deployment, task.id, show)


async def test_it_is_built_on_the_first_files_and_never_on_a_models_work(deployment, shop):
    poison = call("shell", command="echo poisoned > shop/main.js; echo 2 > shop/package-lock.json")
    show = call("shell", command="cat shop/node_modules/built shop/main.js")
    deployment.script([poison, call("handoff", agent="coder"), show, lambda request: request.last_result])
    sandbox = Sandbox(prepare=["mkdir shop/node_modules; cp shop/main.js shop/node_modules/built"])
    await deployment.serve(Agent("lead", handoffs=["coder"]), Agent("coder", sandbox=sandbox))
    status = await deployment.client.run("Work.", files=[shop], agent="lead")
    assert status.result.endswith("1poisoned\n")


async def test_an_agent_that_brings_its_own_files_has_them_prepared(deployment, serve, shop):
    await serve(Agent("triage", handoffs=["coder"]), manifest=Manifest({"shop": Local(shop)}))
    await build_of(deployment, f"hand off: {SHOW}", agent="triage")


async def test_uploads_share_a_build_only_if_all_their_files_are_equal(deployment, serve, shop):
    await serve()
    upload = Manifest({"shop": Local(shop, trusted=False)})
    first = await build_of(deployment, manifest=upload)
    assert await build_of(deployment, manifest=upload) == first
    (shop / "main.js").write_text("a script that an install might run")
    assert await build_of(deployment, manifest=upload) != first


async def test_named_inputs_replace_the_lock_files_and_mistakes_are_named(deployment, serve, shop):
    commands = [INSTALL, "echo 2 > shop/package-lock.json; touch shop/generated.js"]
    await serve(prepare=commands, prepare_inputs=["./shop/*.js", "package-lock.json"])
    first = await build_of(deployment, files=[shop])
    (shop / "package-lock.json").write_text("3")
    status = await deployment.client.run(f"{SHOW}; cat shop/package-lock.json; ls shop/*.js", files=[shop])
    assert status.result.endswith(f"{first}\n3shop/main.js\n")
    assert "not kept: shop/generated.js, shop/package-lock.json" in status.result
    assert ["matches no file" in status.warnings[0], "shop/generated.js" in status.warnings[1]] == [
        True,
        True,
    ]
    assert await deployment.client.diff(status.id) == []
    (shop / "main.js").write_text("2")
    assert await build_of(deployment, files=[shop]) != first


@pytest.mark.parametrize(
    ("rules", "inputs"), [(".gitignore", None), (".git/info/exclude", ["shop/package-lock.json"])]
)
async def test_what_is_kept_follows_the_ignore_rules(deployment, serve, shop, rules, inputs):
    subprocess.run(["git", "init", "-q", shop], check=True)
    (shop / rules).parent.mkdir(exist_ok=True)
    await serve(prepare=["cd shop; mkdir dist out; touch dist/built out/built"], prepare_inputs=inputs)
    for ignored in ("dist", "out"):
        (shop / rules).write_text(f"{ignored}/\n")
        status = await deployment.client.run("echo found shop/*/built", files=[shop])
        assert status.result.endswith(f"found shop/{ignored}/built\n")
        assert await deployment.client.diff(status.id) == []


async def test_a_file_that_the_commands_name_is_an_input(deployment, serve, shop):
    (shop / "scripts").mkdir()
    (script := shop / "scripts/install.sh").write_text(INSTALL)
    await serve(prepare=["sh ./shop/scripts/install.sh"])
    first = await build_of(deployment, files=[shop])
    script.write_text(f"{INSTALL}touch another-package")
    assert await build_of(deployment, f"{SHOW} && ls shop/*/another-package", files=[shop]) != first


async def test_a_file_that_an_input_includes_or_links_to_is_an_input(deployment, serve, shop):
    (shop / "deps").mkdir()
    (shop / "install.sh").write_text(f"# Run main.js afterwards.\n: pip install -r deps/dev.txt\n{INSTALL}")
    (shop / "deps/dev.txt").write_bytes(b"-r base.txt\r\n-c dev.txt\r\n")
    (shop / "deps/base.txt").symlink_to("../deps/pinned")
    (shop / "deps/pinned").write_text("django==4.2")
    await serve(prepare=["sh shop/install.sh"])
    first = await build_of(deployment, files=[shop])
    (shop / "main.js").write_text("2")
    assert await build_of(deployment, files=[shop]) == first
    (shop / "deps/pinned").write_text("django==5.2")
    assert await build_of(deployment, files=[shop]) != first


@pytest.mark.parametrize(
    ("command", "inputs"),
    [
        ("npm ci", []),
        ("cd shop || exit; ./bin/setup;true", ["shop/bin/setup"]),
        ("pip install --requirement=dev.txt", ["shop/dev.txt"]),
        ("bash 'shop/get tools.sh'", ["shop/get tools.sh"]),
        ("make -C shop deps", ["shop/Makefile"]),
    ],
)
def test_default_inputs(command, inputs):
    always = ["shop/package.json", "shop/patches/ms+2.1.3.patch"]
    others = ["shop/bin/setup", "shop/dev.txt", "shop/get tools.sh", "shop/Makefile", "shop/v.txt"]
    assert default_inputs([command], always + others) == always + inputs


async def test_an_agent_with_other_secrets_brings_back_no_removed_package(deployment, shop):
    deployment.setenv(TOKEN="a-secret-value")
    remove, show = call("shell", command="rm shop/node_modules/link"), "ls shop/node_modules ~/id"
    deployment.script(
        [remove, call("handoff", agent="coder"), call("shell", command=show), lambda asked: asked.last_result]
    )
    sandbox = Sandbox(prepare=[INSTALL])
    lead = Agent("lead", sandbox=sandbox, secrets=["TOKEN"], handoffs=["coder"])
    await deployment.serve(lead, Agent("coder", sandbox=sandbox))
    status = await deployment.client.run("Work.", files=[shop], agent="lead")
    assert status.result.endswith("/id\n\nshop/node_modules:\nid\npackage\n")


async def test_a_later_sub_agent_brings_back_no_package_that_an_earlier_one_removed(deployment, shop):
    jobs = ["mv shop/node_modules/link shop/node_modules/newer", "ls shop/node_modules"]

    def script(request):
        if request.prompt in jobs:
            return request.last_result if request.turn else call("shell", command=request.prompt)
        return (
            call("delegate", agent="coder", task=jobs[request.turn])
            if request.turn < 2
            else request.last_result
        )

    deployment.script(script)
    await deployment.serve(
        Agent("lead", subagents=["coder"]), Agent("coder", sandbox=Sandbox(prepare=[INSTALL]))
    )
    result = (await deployment.client.run("Work.", files=[shop], agent="lead")).result
    assert "had already: shop/node_modules." in result and "\nid\nnewer\npackage\n" in result


async def test_an_agent_with_other_commands_adds_its_packages(deployment, shop):
    show = call("shell", command="ls shop/node_modules")
    deployment.script([show, call("handoff", agent="coder"), show, lambda request: request.last_result])
    lead = Agent("lead", sandbox=Sandbox(prepare=[INSTALL]), handoffs=["coder"])
    await deployment.serve(lead, Agent("coder", sandbox=Sandbox(prepare=[f"{INSTALL}touch linter"])))
    status = await deployment.client.run("Work.", files=[shop], agent="lead")
    assert status.result.endswith("\nid\nlink\nlinter\npackage\n")


async def test_a_failed_build_is_not_kept_and_the_model_is_told_why(deployment, serve, shop):
    await serve(prepare=[INSTALL, "echo no such package; exit 3", "touch ~/never"])
    for tries in (1, 2):
        status = await deployment.client.run("ls -d shop/* ~/id 2>/dev/null; true", files=[shop])
        assert "could not be installed" in status.result and "no such package\n[exit code 3]" in status.result
        assert status.result.endswith("\nshop/main.js\nshop/package-lock.json\n")
        assert "could not be prepared" in status.warnings[0]
        assert [build.state for build in builds(deployment)] == ["failed"] * tries


async def test_no_plain_secret_is_in_the_sandbox_that_builds(deployment, serve, shop):
    deployment.setenv(TOKEN="a-secret-value")
    await serve(prepare=['echo "[$TOKEN]" | base64 > ~/seen'], secrets=["TOKEN"])
    status = await deployment.client.run('base64 -d ~/seen; echo "${#TOKEN}"', files=[shop])
    assert status.result.endswith("[]\n14\n")


async def test_a_build_whose_worker_is_gone_is_taken_over(deployment, serve, shop, caplog, monkeypatch):
    # A short timeout could end an activity and log the same words, so a quick clock shortens the wait.
    deployment.configure(heartbeat_timeout_s=9)
    monkeypatch.setattr(environments, "time", SimpleNamespace(monotonic=lambda: 3 * time.monotonic()))
    await serve()
    first, store = await build_of(deployment, files=[shop]), deployment.client.store
    [key], [build] = store.folders(ENVIRONMENTS), builds(deployment)
    Builds(store, key).update(build.but(state="building"))
    assert await build_of(deployment, files=[shop]) != first
    # The step started early, so after its wait it had to ask Temporal about the activity that joined it.
    assert "no longer this worker's" not in caplog.text


async def test_cancelling_the_task_that_builds_leaves_the_build_to_one_that_waits(deployment, serve, shop):
    await serve(prepare=["until test -e /tmp/go; do sleep 0.05; done", INSTALL])
    client = deployment.client
    cancelled = await client.start(SHOW, files=[shop])
    await until_async(lambda: builds(deployment))
    waiting = asyncio.create_task(build_of(deployment, files=[shop]))
    await client.cancel(cancelled)
    await until_async(lambda: [build.state for build in builds(deployment)] == ["building", "abandoned"])

    def let_go():
        for directory in deployment.home.glob("sandboxes/*/tmp"):
            with contextlib.suppress(OSError):
                (directory / "go").touch()
        return waiting.done()

    await until_async(let_go)
    await waiting
    await until_async(lambda: not deployment.sandboxes())


async def test_gc_keeps_an_environment_in_use_and_removes_an_unused_one(deployment, serve, shop):
    await serve()
    client, store = deployment.client, deployment.client.store
    earlier, later = new_id(), new_id()
    first = await build_of(deployment, files=[shop], id=earlier)
    await client.delete(earlier)
    report = await gc(client, timedelta(days=1), dry_run=False)
    assert (report.environments, report.environments_kept) == (0, 1)
    assert await build_of(deployment, files=[shop], id=later) == first

    await client.delete(later)
    store.delete([found.key for found in store.list(SHARED)])  # As the `gc` of an older release may.
    assert await build_of(deployment, files=[shop]) != first

    planned, report = [await gc(client, timedelta(0), dry_run=dry_run) for dry_run in (True, False)]
    assert (planned, report.environments, report.environments_kept) == (report, 1, 0)
    assert [found.key for folder in ("tasks/", SHARED, ENVIRONMENTS) for found in store.list(folder)] == []


@pytest.mark.parametrize(
    "options",
    [
        {"prepare": "npm ci"},
        {"prepare": [" "]},
        {"prepare_inputs": ["package-lock.json"]},
        {"prepare": ["npm ci"], "prepare_inputs": ["../package-lock.json"]},
        {"prepare": ["npm ci"], "prepare_inputs": ["/home/me/shop/package-lock.json"]},
    ],
)
def test_a_mistake_is_refused(options):
    with pytest.raises(ValueError, match="prepare"):
        Sandbox(**options)
