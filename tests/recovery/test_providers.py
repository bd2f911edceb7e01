"""Tasks on every provider. Modal and E2B are loopback stand-ins behind their real clients."""

import pytest

from outlast.storage.checkpoints.records import now
from outlast.testing import call, say
from tests.recovery.rig import eventually, shell
from tests.support import docker
from tests.support.e2b_server import E2BServer
from tests.support.modal_server import ModalServer

PROCESS = [
    shell("echo one >> log; sleep 600 >/dev/null 2>&1 & echo $! > /tmp/pid"),
    call("deploy", label="gated"),
    shell("cat log; grep -qs sleep /proc/$(cat /tmp/pid)/comm && echo alive; true"),
    say("Done."),
]


def stand_in(rig, kind):
    server = rig.cleanup.enter_context(kind())
    rig.setenv(**server.variables(rig.directory))
    return server


def has_let_go(status):
    return status.approvals and status.sandbox.state == "released"


async def move_through(rig, providers):
    task = await rig.client.start("Go.")
    for number, provider in enumerate(providers):
        worker = await rig.spawn(OUTLAST_SANDBOX=provider)
        if number:
            await rig.approve(task)
        label = {"label": str(number)}
        status = await rig.until(task, lambda status: label in [a.arguments for a in status.approvals])  # noqa: B023
        assert status.sandbox.provider == provider
        if number < len(providers) - 1:
            worker.terminate()
            await eventually(lambda: not worker.alive)  # noqa: B023
    await rig.approve(task)
    await rig.finish(task)

    assert (await rig.results(task))[-2].text.split() == [str(number) for number in range(len(providers))]
    assert (await rig.new_sandboxes(task))[::2] == [False] + [True] * (len(providers) - 1)
    assert rig.remains() == []


def travelling(stops):
    """The file is read through a symlink, by a script that must have stayed executable."""
    first = "ln -s log link; echo 'cat link' > show; chmod +x show; "
    turns = [
        shell(f"{'' if stop else first}echo {stop} >> log; ./show") + call("deploy", label=str(stop))
        for stop in range(stops)
    ]
    return [*turns, say("Done.")]


@pytest.mark.acceptance
async def test_a_task_moves_from_provider_to_provider(new_rig):
    async with new_rig(travelling(4), release_after_s=600, heartbeat_timeout_s=None) as rig:
        modal, e2b = stand_in(rig, ModalServer), stand_in(rig, E2BServer)
        await move_through(rig, ["local", "modal", "e2b", "local"])
        assert (len(modal.created), len(e2b.created), modal.running(), e2b.running()) == (1, 1, [], [])


@pytest.mark.acceptance
async def test_a_task_moves_to_docker_and_back(new_rig):
    image = docker.image()
    async with new_rig(
        travelling(3), release_after_s=600, heartbeat_timeout_s=None, docker_image=image
    ) as rig:
        await move_through(rig, ["local", "docker", "local"])
        assert list(rig.home.glob("containers/outlast-*")) == []


@pytest.mark.acceptance
@pytest.mark.parametrize("fate", ["adopted", "swept"])
async def test_a_modal_sandbox_whose_worker_died_while_creating_it(new_rig, fate):
    async with new_rig([shell("echo ran"), say("Done.")], sandbox="modal") as rig:
        modal = stand_in(rig, ModalServer)
        modal.delays_answer = True
        worker = await rig.spawn()
        task = await rig.client.start("Go.")
        await eventually(modal.running)
        worker.kill()
        await eventually(lambda: not worker.alive)
        modal.delays_answer = False
        if fate == "swept":
            await (await rig.handle(task)).terminate()
        await rig.spawn()
        if fate == "adopted":
            await rig.finish(task)
            assert (await rig.results(task))[0].text == "ran\n"
        await eventually(lambda: not modal.running())
        assert len(modal.created) == 1


@pytest.mark.acceptance
async def test_a_task_outlives_the_lifetime_of_its_modal_sandboxes(new_rig):
    # Half the lifetime is kept free for a command, so the second one comes too late for the first sandbox.
    script = [
        shell("echo one >> log; echo two > /tmp/next; sleep 6.5"),
        shell("cat /tmp/next >> log"),
        call("deploy", label="gated"),
        shell("cat log"),
        say("Done."),
    ]
    async with new_rig(
        script, sandbox="modal", modal_lifetime_s=16, release_after_s=600, heartbeat_timeout_s=None
    ) as rig:
        modal = stand_in(rig, ModalServer)
        await rig.spawn()
        task = await rig.client.start("Go.")
        status = await rig.until(task, lambda status: status.approvals)
        modal.expire(status.sandbox.name)
        await rig.approve(task)
        await rig.finish(task)

        assert (await rig.results(task))[-1].text.split() == ["one", "two"]
        assert await rig.new_sandboxes(task) == [False, True, False, True]
        assert modal.running() == []


@pytest.mark.parametrize("stuck", [False, True])
@pytest.mark.acceptance
async def test_e2b_pauses_for_an_approval_and_a_stuck_sandbox_is_left_behind(new_rig, stuck):
    async with new_rig(
        PROCESS,
        sandbox="e2b",
        e2b_lifetime_s=5,
        release_after_s=0,
        keep_processes_s=0,
        heartbeat_timeout_s=None,
    ) as rig:
        e2b = stand_in(rig, E2BServer)
        await rig.spawn()
        task = await rig.client.start("Go.")
        waiting = await rig.until(task, has_let_go)
        assert waiting.approvals[0].notice is None  # No process was stopped.
        sandbox = waiting.sandbox
        paused = sandbox.name
        # The wait takes up more of the lifetime than a running sandbox could spare.
        await eventually(lambda: (now() - sandbox.started_at).total_seconds() > 2.5)
        assert e2b.requests["pause"] == 1
        e2b.refuse = {"resume", "delete"} if stuck else set()
        await rig.approve(task)
        status = await rig.finish(task)

        assert (await rig.results(task))[-1].text.split() == (["one"] if stuck else ["one", "alive"])
        assert (await rig.new_sandboxes(task))[-1] == stuck
        assert any(f"{paused} on e2b could not be removed" in line for line in status.warnings) == stuck
        e2b.refuse = set()
        await eventually(lambda: not e2b.running())
