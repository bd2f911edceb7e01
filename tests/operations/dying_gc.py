"""Runs gc on copy after copy of a store, killing it one write later each time, until it gets through."""

import asyncio
import itertools
import os
import shutil
import signal
import sys
from datetime import timedelta

from outlast import Client
from outlast.client.maintenance import gc
from outlast.core.settings import Settings


def collect(store, writes):
    client, count = Client(Settings(store=store)), itertools.count()
    create, delete = client.store.create, client.store.delete

    def mortal(write, *arguments):
        if next(count) == writes:
            os.kill(os.getpid(), signal.SIGKILL)
        return write(*arguments)

    client.store.create = lambda key, data: mortal(create, key, data)
    client.store.delete = lambda keys: [mortal(delete, [key]) for key in keys]
    asyncio.run(gc(client, timedelta(0), dry_run=False))


for writes in itertools.count():
    copy = shutil.copytree(sys.argv[1], f"{sys.argv[2]}/{writes}")
    if not (child := os.fork()):
        collect(copy, writes)
        os._exit(0)
    if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        sys.exit(code)
