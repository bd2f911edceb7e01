"""A worker in a process of its own, which runs one Python script in a sandbox."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from outlast.core import programs
from outlast.sandboxes.config import Sandbox
from outlast.sandboxes.provider import BucketMount
from outlast.sandboxes.providers.host import linux
from outlast.testing.fleet import Fleet

ROOT = Path(__file__).parents[2]


def spawn(box, script, *, under=(), **options):
    """It prints the output as it comes; with no script, which guest it reached."""
    spec = box.spec
    order = {
        "deployment": box.fleet.deployment,
        "name": spec.name,
        "config": spec.config.model_dump(),
        "mounts": [vars(mount) for mount in spec.mounts],
        "script": script,
    }
    argv = [*under, sys.executable, "-m", __name__, json.dumps(order | options)]
    return subprocess.Popen(argv, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True)


def become(user):
    """Needs a mount namespace of its own, in which what root keeps private becomes reachable."""
    home = os.environ["OUTLAST_HOME"]
    os.chown(home, user, user)
    bwrap = programs.find("bwrap").resolve()
    os.environ["PATH"] = f"{bwrap.parent}:/usr/bin:/bin"
    linux.make_reachable(
        [home, *map(os.path.realpath, (ROOT, sys.prefix, sys.base_prefix, bwrap.parents[1]))]
    )
    linux.become(user)


async def work(deployment, name, config, mounts, script, user=None, then_destroy=False):
    if user:
        become(user)
    fleet = Fleet(Sandbox(**config), deployment)
    box = fleet.plan(name=name, mounts=[BucketMount(**mount) for mount in mounts])
    if not script:
        await fleet.provider.create(box.spec)
        print((await box.guest()).guest_id)
        return await fleet.disconnect()
    await box.start()
    outcome = await box.run(script, language="python", on_output=lambda text: print(text, end="", flush=True))
    print(f"result: {outcome.text}")
    return await (fleet.aclose() if then_destroy else fleet.disconnect())


if __name__ == "__main__":
    asyncio.run(work(**json.loads(sys.argv[1])))
