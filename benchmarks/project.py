"""A made-up project with its dependencies: many small files of text, about ten to a directory."""

import os
import random
from pathlib import Path

from benchmarks.processes import shell, timed
from benchmarks.rig import Rig

MEAN_BYTES = 4300
FILES_A_PACKAGE = 100


def files_for(rig: Rig) -> int:
    return int(os.environ.get("BENCH_FILES") or rig.scale(60_000, quick=1500))


def make_project(root: Path, files: int) -> Path:
    chance = random.Random(files)
    words = [chance.randbytes(chance.randint(1, 5)).hex() for _ in range(2000)]
    text = " ".join(chance.choices(words, k=1_500_000)).encode()
    for number in range(files):
        package, module = divmod(number, FILES_A_PACKAGE)
        directory = root / "vendor" / f"package{package}" / f"part{module // 10}"
        if module % 10 == 0:
            directory.mkdir(parents=True)
        start, length = chance.randrange(len(text) // 2), int(chance.expovariate(1 / MEAN_BYTES))
        (directory / f"module{module}.js").write_bytes(text[start : start + length])
    (root / "main.js").write_text("console.log('hello')\n")
    return root


async def copy_s(rig: Rig, project: Path) -> float:
    """The copy stays until the row ends, since a disk is slow to reuse what was just deleted."""
    return await timed(shell(f"cp -a {project} .", rig.new_directory()))
