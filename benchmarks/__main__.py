"""Runs the benchmarks: `python -m benchmarks [ROW …] [--quick | --long]`."""

import argparse
import asyncio
import os
import signal
import sys
import time
import traceback
from importlib import import_module

from benchmarks import results
from benchmarks.rows import ROWS
from tests.conftest import ACCOUNT_PREFIXES, QUIET


async def measure(name: str, size: results.Size) -> results.Result:
    from benchmarks.rig import Rig  # Imports the SDKs, which must not see the user's accounts.

    async with Rig(size) as rig:
        result: results.Result = await import_module(f"benchmarks.rows.{name}").run(rig)
    return result.model_copy(update={"versions": rig.versions})


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Measure Outlast and its peers."
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (default: all)")
    sizes = parser.add_mutually_exclusive_group()
    for size, meaning in {"quick": "tiny runs, never published", "long": "the largest sizes"}.items():
        sizes.add_argument(f"--{size}", dest="size", action="store_const", const=size, help=meaning)
    parser.set_defaults(size="usual")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")

    for variable in [variable for variable in os.environ if variable.startswith(ACCOUNT_PREFIXES)]:
        del os.environ[variable]
    os.environ.update(QUIET)

    # Either signal ends the servers too, also in a background job, which inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    broken = []
    for name in options.rows or ROWS:
        print(f"\n## {name}\n", flush=True)
        began = time.monotonic()
        try:
            result = asyncio.run(measure(name, options.size))
        except Exception:
            traceback.print_exc()
            broken.append(name)
            continue
        results.save(name, result, options.size)
        print(result.markdown())
        if result.targets:
            print(f"\n{results.targets_table(result.targets)}")
        print(f"\n({time.monotonic() - began:.0f} s)", flush=True)
    print(f"\nThe results are in {results.path(options.size)}")
    if broken:
        sys.exit(f"error: these rows did not finish: {', '.join(broken)}")


if __name__ == "__main__":
    main()
