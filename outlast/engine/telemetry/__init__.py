"""Logs, metrics and traces. Importing this package loads no SDK."""

from outlast.engine.telemetry.logs import configure_logging

__all__ = ["configure_logging"]
