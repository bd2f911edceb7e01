"""A removed sandbox's workspace serves the next sandbox, which must not be able to tell."""

import asyncio
import os
import random
from datetime import timedelta

import pytest

from outlast import Agent, Sandbox, tool
from outlast.client.maintenance import gc
from outlast.core.turnstile import Turnstile
from outlast.engine.sandboxes import kept_trees
from outlast.sandboxes import guest_client
from outlast.sandboxes.providers import local
from outlast.sandboxes.providers.host import kept_trees as host
from outlast.testing import call
from tests.support.waiting import until_async

DESCRIBE = """python3 - <<'END'
import hashlib, os, stat
for top, directories, files in os.walk("."):
    directories.sort()
    for path in sorted(os.path.join(top, name) for name in [*directories, *files]):
        found = os.lstat(path)
        content = os.readlink(path).encode() if os.path.islink(path) else b""
        if stat.S_ISREG(found.st_mode):
            content = open(path, "rb").read() + bytes(found.st_nlink)
        attributes = os.listxattr(path, follow_symlinks=False)
        print(ascii(path), found.st_mode, found.st_mtime_ns, hashlib.md5(content).hexdigest()[:8], attributes)
print(os.listxattr("."))
END"""

WAIT = "touch /tmp/ready; until test -e /tmp/go; do sleep 0.05; done"

TAMPERING = [
    "echo left behind > p/a/new; mkdir -p p/b/deep/er; chmod 0 p/b/deep",
    "cp -p p/a/0 /tmp/was; printf X | dd of=p/a/0 conv=notrunc; touch -r /tmp/was p/a/0",
    "mv p/a p/swap; mv p/b p/a; mv p/swap p/b",
    "mv p/c/1 p/c/swap; mv p/c/2 p/c/1; mv p/c/swap p/c/2",
    "rm -r p/c/inner; ln -s /etc p/c/inner",
    "rm p/b/1; mkdir p/b/1",
    "ln p/b/2 p/twin; echo more >> p/twin; rm p/twin",
    "ln -sfn elsewhere p/link; echo more >> p/hard",
    "chmod 777 p/read-only; chmod +x p/a/2",
    "python3 -c \"import os; [os.setxattr(p, 'user.note', b'x') for p in ('.', 'p', 'p/c', 'p/a/1')]\"",
    "python3 -c \"import mmap; f = open('p/c/0', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0] += 1\"",
    "ls -l /proc/[0-9]*/fd | grep inventory",
]


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "p"
    for directory in ("a", "b", "c", "c/inner", "read-only", "plenty"):
        (root / directory).mkdir(parents=True)
        for name in range(40 if directory == "plenty" else 3):
            # Enough for a pack, since the content of a layer differs from task to task.
            (root / directory / str(name)).write_text(f"{directory} {name}\n" * 1000)
    (root / "link").symlink_to("a/0")
    (root / os.fsdecode(b"caf\xe9")).write_text("a name that is not UTF-8")
    (root / "linked").write_text("two names")
    os.link(root / "linked", root / "hard")
    (root / "read-only").chmod(0o555)
    (root / "plenty/2").chmod(0o6775)
    (root / "plenty/3").write_bytes(b"Long enough for a reflink.\n" * 5000)
    return root


@pytest.fixture
def sent(deployment, monkeypatch):
    """The files that are sent to sandboxes. The model runs the next of `deployment.commands`."""
    deployment.home.mkdir(exist_ok=True)
    if not host._shows_every_change(deployment.home / "trees"):
        pytest.skip("This disk's change times miss some writes, so no tree is kept on it.")
    paths, encode = [], guest_client.encode

    def noting(tree, changes, environment):
        for change in changes:
            if tree == "workspace" and change.kind == "file":
                paths.append(change.path)
            yield change

    monkeypatch.setattr(kept_trees, "MIN_PATHS", 10)
    monkeypatch.setattr(guest_client, "encode", lambda *given: encode(given[0], noting(*given), given[2]))

    def script(request):
        return request.last_result if request.turn % 2 else call("shell", command=commands.pop(0))

    commands = deployment.commands = []
    deployment.script(script)
    return paths


async def run(deployment, command, **options):
    deployment.commands.append(command)
    status = await deployment.client.run("Work.", **options)
    assert status.state == "completed", status
    await until_async(lambda: not list(deployment.home.glob("sandboxes/*")))
    return status


def waiting(deployment):
    return list(deployment.home.glob("sandboxes/*/tmp/ready"))


def trees(deployment):
    return list(deployment.home.glob("trees/*/workspace"))


async def test_nothing_that_a_task_did_reaches_the_next_one(deployment, project, sent):
    await deployment.serve(Agent("coder"))
    cold = (await run(deployment, DESCRIBE, files=[project])).result
    assert len(sent) == 58

    shuffled = random.Random(os.environ.get("OUTLAST_TEST_SEED", 0)).sample(TAMPERING, len(TAMPERING))
    for commands in (shuffled[:4], shuffled[4:8], shuffled[8:]):
        sent.clear()
        status = await run(
            deployment, "\n".join([DESCRIBE, "{", *commands, "true; } 2>/dev/null"]), files=[project]
        )
        assert status.result == cold
        assert 0 < len(sent) < 20 and not any("plenty" in path for path in sent)
    assert (await run(deployment, DESCRIBE, files=[project])).result == cold
    assert len(trees(deployment)) == 1


@pytest.mark.parametrize("part", range(2))
async def test_a_sandbox_in_use_is_copied_without_what_its_commands_did(deployment, project, sent, part):
    await deployment.serve(Agent("coder"))
    shuffled = random.Random(os.environ.get("OUTLAST_TEST_SEED", 0)).sample(TAMPERING, len(TAMPERING))
    pipe = "rm p/plenty/1; mkfifo p/plenty/1"
    deployment.commands.append("\n".join([DESCRIBE, "{", pipe, *shuffled[part::2], WAIT, "} 2>/dev/null"]))
    first = await deployment.client.start("Work.", files=[project])
    [ready] = await until_async(lambda: waiting(deployment))

    sent.clear()
    deployment.commands.append(f"{DESCRIBE}\nfind . ! -user $(id -u)")
    copied = await deployment.client.run("Work.", files=[project])
    ready.with_name("go").touch()

    assert copied.result == (await deployment.client.wait(first)).result
    assert [path for path in sent if "plenty" in path] == ["p/plenty/1"] and len(sent) < 20


async def test_tasks_that_start_together_fetch_their_files_once(deployment, project, sent, monkeypatch):
    monkeypatch.setattr(local, "_large_starts", Turnstile(1, longest_s=60))
    await deployment.serve(Agent("coder"))
    deployment.commands += [f"{DESCRIBE}\n{WAIT}"] * 3
    tasks = await asyncio.gather(*(deployment.client.start("Work.", files=[project]) for _ in range(3)))
    await until_async(lambda: len(waiting(deployment)) == 3)
    for ready in waiting(deployment):
        ready.with_name("go").touch()
    statuses = [await deployment.client.wait(task) for task in tasks]
    assert len({status.result for status in statuses}) == 1 and "plenty/39" in statuses[0].result
    assert sent.count("p/plenty/39") == 1


async def test_a_follow_up_and_a_fork_get_only_the_difference(deployment, project, sent):
    await deployment.serve(Agent("coder"))
    client = deployment.client
    first = await run(
        deployment, f"rm -r p/b; echo edited > p/a/0; echo new > p/new\n{DESCRIBE}", files=[project]
    )
    sent.clear()
    deployment.commands.append(DESCRIBE)
    await client.resume(first.id, "Again.")
    assert (await client.wait(first.id)).result.endswith(first.result)
    assert sorted(sent) == ["p/a/0", "p/hard", "p/linked", "p/new"]

    await until_async(lambda: trees(deployment))
    sent.clear()
    deployment.commands.append("cat p/b/0 p/a/0 | uniq; ls p/new 2>/dev/null || true")
    assert (await client.wait(await client.fork(first.id, 0))).result == "b 0\na 0\n"
    assert sorted(sent) == ["p/a/0", "p/b/0", "p/b/1", "p/b/2", "p/hard", "p/linked"]


async def test_an_edit_between_two_tasks_rewrites_only_its_file(deployment, project, sent):
    await deployment.serve(Agent("coder"))
    for number in range(100):  # All the files are in one pack, so only these make the kept tree worth taking.
        (project / f"empty{number}").mkdir()
    show, edited = "stat -c %z p/plenty/5; head -c 6 p/plenty/6", project / "plenty/6"
    first, before = await run(deployment, show, files=[project]), edited.stat()
    edited.write_text(edited.read_text().upper())
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = await run(deployment, show, files=[project])
    assert first.result.endswith("plenty") and second.result == first.result.replace("plenty", "PLENTY")


async def test_what_a_task_installed_is_fetched_while_it_waits(deployment, sent, tmp_path):
    deployment.configure(release_after_s=0)
    install = call("shell", command="for n in $(seq 30); do echo $n > $n; done; echo home > ~/file")
    show = call("shell", command="cat 30 ~/file /tmp/set-up")
    deployment.script([install, call("deploy"), show, lambda request: request.last_result])
    deploy = tool(lambda: "ok", name="deploy", needs_approval=True)
    await deployment.serve(Agent("coder", tools=[deploy], sandbox=Sandbox(setup=["echo up > /tmp/set-up"])))
    task = await deployment.client.start("Work.")
    status = await deployment.until(
        task, lambda status: status.sandbox and status.sandbox.state == "released"
    )
    assert len(sent) == 30 and not deployment.sandboxes()
    await deployment.client.approve(task, status.approvals[0].id)
    assert (await deployment.client.wait(task)).result.endswith("30\nhome\nup\n")
    assert len(sent) == 30


@pytest.mark.parametrize("damage", ["edited", "removed", "added", "restarted", "collected"])
async def test_a_tree_that_cannot_be_vouched_for_is_not_used(deployment, project, sent, damage):
    await deployment.serve(Agent("coder"))
    cold = await run(deployment, DESCRIBE, files=[project])
    [tree] = trees(deployment)
    if damage == "edited":
        (tree / "p/plenty/7").write_text("changed on the worker")
    elif damage == "removed":
        (tree / "p/plenty/7").unlink()
    elif damage == "added":
        (tree / "stray").touch()
    elif damage == "restarted":
        host.inventory_of(tree.parent).rename(tree.parent / "inventory-of-another-boot")
    else:
        summary = tree.parent / "kept.json"
        summary.write_text(summary.read_text().replace("/layers/", "-gone/layers/"))
    sent.clear()
    assert (await run(deployment, DESCRIBE, files=[project])).result == cold.result
    assert len(sent) == 58


async def test_a_secret_is_not_kept(deployment, project, sent):
    deployment.setenv(TOKEN="a-secret-value")
    await deployment.serve(Agent("coder", secrets=["TOKEN"]))
    first = await run(deployment, "echo $TOKEN > p/plenty/token", files=[project])
    deployment.commands.append('test "$(cat p/plenty/token)" = "$TOKEN" && echo filled')
    await deployment.client.resume(first.id, "Again.")
    assert (await deployment.client.wait(first.id)).result.endswith("filled\n")
    [tree] = await until_async(lambda: trees(deployment))
    assert (tree / "p/plenty/0").exists()
    assert not [
        path for path in tree.parent.rglob("*") if path.is_file() and b"a-secret" in path.read_bytes()
    ]


async def test_delete_and_gc_remove_the_trees_of_their_tasks_and_no_other(deployment, tmp_path, sent):
    await deployment.serve(Agent("coder"))
    tasks = {}
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        for number in range(20):
            (tmp_path / name / str(number)).write_text(name)
        tasks[name] = (await run(deployment, "true", files=[tmp_path / name])).id
    assert len(trees(deployment)) == 2

    await deployment.client.delete(tasks["one"])

    [left] = (deployment.home / "trees").iterdir()
    assert os.listdir(left / "workspace") == ["two"]

    await gc(deployment.client, timedelta(0), dry_run=True)
    assert left.exists()
    await gc(deployment.client, timedelta(0), dry_run=False)
    assert not left.exists()


async def test_unrelated_trees_are_left_alone_and_the_oldest_goes_first(deployment, tmp_path, sent):
    deployment.configure(max_kept_bytes=2 * 25 * host.BYTES_A_PATH)
    await deployment.serve(Agent("coder"))
    for name in ("one", "two", "three"):
        (tmp_path / name).mkdir()
        for number in range(20):
            (tmp_path / name / str(number)).write_text(name)
        await run(deployment, "true", files=[tmp_path / name])
    assert sorted(name for tree in trees(deployment) for name in os.listdir(tree)) == ["three", "two"]

    for tree in trees(deployment):
        os.utime(tree.parent, (0, 0))
    host.KeptTrees(deployment.home, 2**30).trim()
    assert os.listdir(deployment.home / "trees") == []
