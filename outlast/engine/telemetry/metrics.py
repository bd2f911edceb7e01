"""Prometheus metrics: Temporal's own, and ours through the same exporter."""

import ipaddress
import logging
from datetime import timedelta
from functools import cache

from temporalio.common import MetricMeter
from temporalio.runtime import (
    LogForwardingConfig,
    LoggingConfig,
    PrometheusConfig,
    Runtime,
    TelemetryConfig,
    TelemetryFilter,
)

from outlast.core.errors import OutlastError
from outlast.core.settings import EnvSettings
from outlast.storage.checkpoints.checkpoint import Checkpoint

STEP_SECONDS = "outlast_step_duration_seconds"
STEP_BUCKETS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)
MAX_CAUSES = 50
"""An app's tools may name causes of their own. Past this many, a new one is counted as `other`."""


class MetricsSettings(EnvSettings):
    metrics_address: str | None = None
    """Where `/metrics` is served, such as `127.0.0.1:9464`."""


@cache
def temporal_runtime(address: str | None) -> Runtime:
    """The Temporal SDK's native runtime, which logs through ours.

    It never frees its port, so it is cached.
    """
    logs = LoggingConfig(
        TelemetryFilter(core_level="WARN", other_level="ERROR"),
        LogForwardingConfig(logging.getLogger("temporalio.core"), prepend_target_on_message=False),
    )
    if address is None:
        return Runtime(telemetry=TelemetryConfig(logging=logs))
    try:
        host, _, port = address.rpartition(":")
        ipaddress.ip_address(host.strip("[]"))
        exporter = PrometheusConfig(
            f"{host}:{int(port)}",
            counters_total_suffix=True,
            durations_as_seconds=True,
            histogram_bucket_overrides={STEP_SECONDS: STEP_BUCKETS},
        )
        return Runtime(telemetry=TelemetryConfig(logging=logs, metrics=exporter))
    except (ValueError, RuntimeError) as error:
        raise OutlastError(
            "bad_setting",
            f"OUTLAST_METRICS_ADDRESS: {address!r} cannot be served ({error}); "
            "give an IP address and a free port, such as 127.0.0.1:9464",
        ) from None


class Metrics:
    """No label holds an id or anything else that a task can choose."""

    def __init__(self, meter: MetricMeter) -> None:
        self._steps = meter.create_counter("outlast_steps", "Steps committed")
        self._durations = meter.create_histogram_timedelta(STEP_SECONDS, "Time that a step worked", "s")
        self._tokens = meter.create_counter("outlast_tokens", "Tokens of committed steps")
        self._sandboxes = meter.create_counter("outlast_sandboxes_made", "Sandboxes that ran a first step")
        self._retries = meter.create_counter("outlast_retries", "Attempts that failed and are tried again")
        self._ended = meter.create_counter("outlast_tasks_ended", "Tasks that ended")
        self._causes: set[str] = set()

    def step(self, parent: Checkpoint, checkpoint: Checkpoint) -> None:
        self._steps.add(1, {"kind": checkpoint.kind})
        if checkpoint.kind in ("start", "resume"):
            return  # These do no work, and a fork's usage starts again from nothing.
        before, after = parent.state.usage, checkpoint.state.usage
        worked = timedelta(seconds=max(after.seconds - before.seconds, 0))
        self._durations.record(worked, {"kind": checkpoint.kind})
        for kind in ("input", "cached", "output"):
            if (used := getattr(after, f"{kind}_tokens") - getattr(before, f"{kind}_tokens")) > 0:
                self._tokens.add(used, {"kind": kind})
        sandbox = checkpoint.sandbox
        if sandbox and not (parent.sandbox and parent.sandbox.name == sandbox.name):
            self._sandboxes.add(1, {"provider": sandbox.provider})

    def retry(self, cause: str) -> None:
        if len(self._causes) < MAX_CAUSES:
            self._causes.add(cause)
        self._retries.add(1, {"cause": cause if cause in self._causes else "other"})

    def ended(self, state: str) -> None:
        self._ended.add(1, {"state": state})
