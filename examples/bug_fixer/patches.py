"""A task's fix as a patch: its changes, less the tests."""

from collections.abc import Collection

from outlast import Client

LEFT_BY_PATCH = (".orig", ".rej")


async def patch_of(client: Client, task: str, leave_out: Collection[str]) -> str:
    changes = await client.diff(task, skip=lambda path: path in leave_out or path.endswith(LEFT_BY_PATCH))
    # A file that is too large to diff has only a header, for which `git apply` would refuse the whole patch.
    return "".join(change.patch for change in changes if not change.truncated)
