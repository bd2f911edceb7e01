"""Sets the store up, at every start: `bucket.py VOLUME`.

It makes the writes to SeaweedFS's volume synchronous, creates the bucket of OUTLAST_STORE, and waits until
that takes a write.
"""

import array
import fcntl
import os
import sys
import time
from contextlib import suppress

from botocore.exceptions import BotoCoreError, ClientError

from outlast.core.errors import Outage
from outlast.storage.stores import identify
from outlast.storage.stores.s3 import S3Store

# From linux/fs.h, for 64-bit machines.
FS_IOC_GETFLAGS, FS_IOC_SETFLAGS, FS_SYNC_FL = 0x80086601, 0x40086602, 0x8


def make_synchronous(path: str) -> None:
    """Does what `chattr -R +S` does. Files that are made later inherit the flag from their directory.

    SeaweedFS answers before a write is on disk, so a power cut could lose steps that Temporal has recorded.
    """
    with suppress(FileNotFoundError):
        file, flags = os.open(path, os.O_RDONLY), array.array("i", [0])
        try:
            fcntl.ioctl(file, FS_IOC_GETFLAGS, flags)
            flags[0] |= FS_SYNC_FL
            fcntl.ioctl(file, FS_IOC_SETFLAGS, flags)
            os.fsync(file)
        finally:
            os.close(file)
        for entry in os.scandir(path) if os.path.isdir(path) else ():
            if entry.is_dir(follow_symlinks=False) or entry.is_file(follow_symlinks=False):
                make_synchronous(entry.path)


try:
    make_synchronous(sys.argv[1])
except OSError as error:
    print(f"warning: a power cut can lose the last steps; put the volume on ext4 or XFS ({error})")

store, deadline = S3Store(os.environ["OUTLAST_STORE"]), time.monotonic() + 120
while True:
    try:
        with suppress(
            store.client.exceptions.BucketAlreadyOwnedByYou, store.client.exceptions.BucketAlreadyExists
        ):
            store.client.create_bucket(Bucket=store.bucket)
        print(f"{store.url} is ready, with id {identify(store)}")
        break
    except (BotoCoreError, ClientError, Outage) as error:
        if time.monotonic() > deadline:
            sys.exit(f"{store.url} cannot be set up: {error}")
        time.sleep(0.5)
