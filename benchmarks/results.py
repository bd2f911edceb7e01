"""What a benchmark finds, and the file that keeps the latest finding of each."""

import os
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel, Field, TypeAdapter

ROOT = Path(__file__).parents[1]
Size = Literal["quick", "usual", "long"]


class Target(BaseModel):
    work: str
    goal: str
    measured: str
    met: bool


def target(work: str, goal: str, measured: str, met: bool) -> Target:
    return Target(work=work, goal=goal, measured=measured, met=met)


def _machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{len(os.sched_getaffinity(0))} cores ({next(names, platform.machine())}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory, "
        f"Linux {platform.release().partition('-')[0]}, Python {platform.python_version()}"
    )


class Result(BaseModel):
    table: list[list[str]]
    """The first row is the heading."""
    targets: list[Target] = []
    headline: str = ""
    versions: dict[str, str] = {}
    bars: dict[str, float] = {}
    """For the chart."""
    machine: str = Field(default_factory=_machine)

    def markdown(self) -> str:
        return table(self.table)


_FILE = TypeAdapter(dict[str, Result])


def path(run: Size = "usual") -> Path:
    return ROOT / "build" / "bench" / ("quick.json" if run == "quick" else "results.json")


def load(run: Size = "usual") -> dict[str, Result]:
    return _FILE.validate_json(path(run).read_bytes()) if path(run).exists() else {}


def save(name: str, result: Result, run: Size) -> None:
    path(run).parent.mkdir(parents=True, exist_ok=True)
    path(run).write_bytes(_FILE.dump_json(load(run) | {name: result}, indent=1))


def table(rows: Sequence[Sequence[str]]) -> str:
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *body])


def targets_table(targets: Iterable[Target]) -> str:
    rows = [[each.work, each.goal, each.measured, "yes" if each.met else "**no**"] for each in targets]
    return table([["Work", "Target", "Measured", "Met"], *rows])


def duration(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms" if seconds < 2 else f"{seconds:,.1f} s"


def size(count: float) -> str:
    return f"{count / 1e3:,.1f} KB" if abs(count) < 1e6 else f"{count / 1e6:,.1f} MB"


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x"
