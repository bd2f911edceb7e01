"""Earlier releases, taken from this repository's history and run in processes of their own."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

COMMITS = {"0.1.0": "c363faa", "0.2.0": "004a6ad"}
ROOT = Path(__file__).parents[2]


def unpack(version: str, directory: Path) -> Path:
    archive = subprocess.run(
        ["git", "archive", COMMITS[version]], cwd=ROOT, stdout=subprocess.PIPE, check=True
    )
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
    return directory


def environment(release: Path, **variables: str) -> dict[str, str]:
    """The variables under which `import outlast` gives that release."""
    return {**os.environ, "PYTHONPATH": str(release), **variables}


async def old_client(release: Path, *statements: str) -> None:
    """Runs the statements in a coroutine of that release, where `client` is its `Client`."""
    body = "".join(f"\n    {each}" for each in statements)
    program = f"import asyncio, outlast\nasync def main(client):{body}\nasyncio.run(main(outlast.Client()))"
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, cwd=release, env=environment(release)
    )
    assert await process.wait() == 0
