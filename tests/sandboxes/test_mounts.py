import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from outlast.core.errors import Outage, OutlastError
from outlast.sandboxes.provider import BucketMount, SandboxLost
from tests.sandboxes import worker
from tests.sandboxes.harness import on
from tests.sandboxes.test_local import have_ended, processes_of
from tests.support.servers import free_port
from tests.support.waiting import until_async

pytestmark = [
    on("local", "docker"),
    pytest.mark.skipif(
        not (os.access("/dev/fuse", os.W_OK) and shutil.which("fusermount3")),
        reason="mounts need /dev/fuse and the fuse3 package",
    ),
]


def mount_of(minio, bucket):
    keys = {"AWS_ACCESS_KEY_ID": minio.ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": minio.SECRET_KEY}
    return BucketMount("in/data", bucket, "set/", True, minio.endpoint, "us-east-1", keys)


@pytest.fixture(scope="module")
def filled(minio):
    minio.start()
    s3, bucket = minio.client(), minio.new_bucket()
    with ThreadPoolExecutor(4) as threads:
        list(
            threads.map(
                lambda n: s3.put_object(Bucket=bucket, Key=f"set/{n}", Body=b"file %d" % n), range(500)
            )
        )
    s3.put_object(Bucket=bucket, Key="set-apart", Body=b"not mounted")
    return mount_of(minio, bucket)


@pytest.fixture(autouse=True)
def docker_may_enter(fleet):
    needs_leave = fleet.provider.name == "docker" and os.geteuid() != 0
    if needs_leave and "user_allow_other" not in Path("/etc/fuse.conf").read_text().splitlines():
        pytest.skip("Docker mounts need root, or user_allow_other in /etc/fuse.conf")


@pytest.fixture
async def engine_sees_mounts(fleet, filled, home):
    """An engine in a mount namespace of its own does not, and must be refused rather than show nothing."""
    if fleet.provider.name != "docker":
        return
    try:
        await fleet.start(mounts=[filled])
    except OutlastError as error:
        if "does not see the worker's mounts" not in error.message:
            raise
        assert await fleet.names() == []
        assert str(home) not in Path("/proc/mounts").read_text()
        pytest.skip("this Docker engine does not see mounts made after it started")
    await fleet.aclose()


@pytest.fixture
def directory_of(fleet, home):
    return lambda box: home / {"local": "sandboxes", "docker": "containers"}[fleet.provider.name] / box.name


@pytest.mark.usefixtures("engine_sees_mounts")
async def test_a_mount_is_live_read_only_and_outlives_its_worker(fleet, minio, filled, directory_of, home):
    box = fleet.plan(mounts=[filled])
    script = "import os; print(len(os.listdir('in/data')), open('in/data/7').read())"
    assert "result: 500 file 7" in worker.spawn(box, script).communicate()[0]
    assert await box.python(script) == "500 file 7"
    assert [change.path for change in box.changes if change.path.startswith("in/data/")] == []

    for body in ("first", "FIRST", "and then longer"):
        minio.client().put_object(Bucket=filled.bucket, Key="set/8", Body=body.encode())
        assert await box.output("cat in/data/8") == body
    assert "Read-only" in (await box.run("rm in/data/7")).text
    await box.output("touch in/beside")

    assert minio.SECRET_KEY not in await box.output("env; cat /proc/mounts")
    processes = processes_of(directory_of(box))
    assert not any(minio.SECRET_KEY in " ".join(process.cmdline()) for process in processes)
    on_disk = []
    for parent, directories, files in os.walk(home):
        directories[:] = [name for name in directories if not os.path.ismount(Path(parent, name))]
        on_disk += [Path(parent, name).read_bytes() for name in files if Path(parent, name).is_file()]
    assert not any(b"file 499" in data or minio.SECRET_KEY.encode() in data for data in on_disk)

    await fleet.provider.destroy(box.name)
    assert have_ended(processes[1:])
    assert str(home) not in Path("/proc/mounts").read_text()
    assert minio.client().list_objects_v2(Bucket=filled.bucket)["KeyCount"] == 501


@pytest.mark.usefixtures("engine_sees_mounts")
async def test_writes_arrive_with_the_result_and_a_dead_mount_loses_the_sandbox(fleet, minio, directory_of):
    mount = replace(mount_of(minio, minio.new_bucket()), read_only=False)
    box = await fleet.start(mounts=[mount])

    def stored(name):
        return minio.client().get_object(Bucket=mount.bucket, Key=f"set/{name}")["Body"].read()

    await box.output("(echo a; /usr/bin/env echo b; echo c) > in/data/log; echo d >> in/data/log")
    assert stored("log") == b"a\nb\nc\nd\n"
    await box.output("head -c 20000000 /dev/zero > in/data/large")
    assert stored("large") == bytes(20_000_000)

    processes = processes_of(directory_of(box))
    [rclone] = [process for process in processes if process.name() == "rclone"]
    rclone.kill()
    await until_async(lambda: have_ended(processes))
    with pytest.raises(SandboxLost):
        await box.run("ls in/data")
    with pytest.raises(SandboxLost):
        await fleet.provider.connect(box.name)

    await box.start()
    assert await box.output("ls in/data") == "large\nlog"


async def test_a_mount_that_fails_leaves_no_sandbox(fleet, filled):
    for wrong, error in (
        ({"bucket": "no-such-bucket"}, OutlastError),
        ({"credentials": filled.credentials | {"AWS_SECRET_ACCESS_KEY": "wrong"}}, OutlastError),
        ({"path": "../out"}, OutlastError),
        ({"endpoint": f"http://127.0.0.1:{free_port()}"}, Outage),
    ):
        with pytest.raises(error, match="cannot mount"):
            await fleet.start(mounts=[replace(filled, **wrong)])
        assert await fleet.names() == []
