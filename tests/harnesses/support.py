import glob
from pathlib import Path

import zstandard

from outlast.testing import call
from tests.support.waiting import until_async


def shell(command):
    return call("shell", command=command)


async def completed(deployment, task):
    status = await deployment.client.wait(task)
    log = await deployment.client.log(task)
    story = "\n".join(f"{entry.step} {entry.kind} {entry.summary}" for entry in log)
    assert status.state == "completed", f"{status.error}\n{status.warnings}\n{story}"
    return status


async def run(deployment, prompt="Work.", **options):
    return await completed(deployment, await deployment.client.start(prompt, **options))


def told(request):
    """All the user texts of a request."""
    return "\n".join(request.user_texts)


async def made_in_var_tmp(deployment, name):
    """Waits until a command in a local sandbox has made that file, and returns its path on this machine."""
    pattern = f"{deployment.home}/sandboxes/*/var-tmp/{name}"
    [path] = await until_async(lambda: glob.glob(pattern), 60)
    return Path(path)


def unpacked(data):
    """Most stored objects are compressed."""
    try:
        return zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read()
    except zstandard.ZstdError:
        return data
