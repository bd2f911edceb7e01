"""Outlast's log lines, for a program of your own."""

from outlast.engine.telemetry import configure_logging

__all__ = ["configure_logging"]
