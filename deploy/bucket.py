"""Creates the bucket of OUTLAST_STORE, and waits until it takes a write. Runs at every start."""

import os
import sys
import time
from contextlib import suppress

from botocore.exceptions import BotoCoreError, ClientError

from outlast.core.errors import Outage
from outlast.storage.stores import identify
from outlast.storage.stores.s3 import S3Store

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
