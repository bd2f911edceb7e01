"""Release 0.1.0, taken from this repository's history and run in processes of its own."""

import os
import subprocess
from pathlib import Path

COMMIT = "c363faa"
ROOT = Path(__file__).parents[2]


def unpack(directory: Path) -> Path:
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
    return directory


def environment(release: Path, **variables: str) -> dict[str, str]:
    """In which `import outlast` gives that release."""
    return {**os.environ, "PYTHONPATH": str(release), **variables}
