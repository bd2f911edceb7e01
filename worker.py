"""Runs a worker: `python worker.py [APP]`."""

import argparse
import asyncio
import sys

from outlast.agents.app import App
from outlast.core.errors import Outage, OutlastError
from outlast.engine.telemetry import configure_logging
from outlast.service.worker import serve


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Serve agents until SIGTERM or Ctrl-C. The same as `outlast worker`.",
        epilog="Configured by the environment: TEMPORAL_ADDRESS, OPENAI_API_KEY, OUTLAST_MODEL, "
        "OUTLAST_STORE, OUTLAST_SANDBOX and OUTLAST_TASK_QUEUE. `outlast doctor` checks them.",
    )
    parser.add_argument(
        "app",
        nargs="?",
        metavar="APP",
        help="a .py file or a module with agents (default: one general agent)",
    )
    source = parser.parse_args().app
    try:
        configure_logging()
        asyncio.run(serve(App.load(source)))
    except (Outage, OutlastError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
