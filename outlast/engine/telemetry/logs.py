"""Log lines that carry the task's id, and neither secrets nor control characters."""

import json
import logging
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Literal

from outlast.core.contracts import TASK_WORKFLOW
from outlast.core.secrets import as_errors_quote, secrets_in_environment
from outlast.core.settings import EnvSettings
from outlast.core.text import mask

current_task: ContextVar[str | None] = ContextVar("current_task", default=None)
"""The id of the activity's task. The activity's asyncio tasks, threads and tool functions inherit it."""

_secrets: set[str] = set()


class LogSettings(EnvSettings):
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] | None = None


def configure_logging(level: int | str = logging.INFO) -> None:
    """Log to stderr from `level` up, or from `OUTLAST_LOG_LEVEL`. Libraries only get to warn."""
    settings = LogSettings.load()
    hide(secrets_in_environment())
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json() if settings.log_format == "json" else _Text())
    logging.basicConfig(level=settings.log_level or level, handlers=[handler], force=True)
    logging.captureWarnings(True)
    # Below WARNING, libraries log every request, and some of them log its body.
    quiet = max(logging.getLogger().level, logging.WARNING)
    for library in _LIBRARIES:
        logging.getLogger(library).setLevel(quiet)


_LIBRARIES = (
    *("asyncio", "azure", "boto3", "botocore", "docker", "e2b", "filelock", "grpclib", "hpack", "httpcore"),
    *("httpcore2", "httpx", "httpx2", "markdown_it", "mcp", "modal", "openai", "s3transfer", "urllib3"),
    *("temporalio.client", "temporalio.worker"),
)


def hide(secrets: Iterable[str]) -> None:
    """Mask these in every later line, also where an exception shows them escaped."""
    global _secrets
    # Make a new set, since another thread may be reading the old one.
    _secrets = _secrets | as_errors_quote(secrets)


def _task(record: logging.LogRecord) -> str | None:
    workflow = sys.modules.get("temporalio.workflow")
    if hasattr(workflow, "in_workflow") and workflow and workflow.in_workflow():
        kind, name = workflow.info().workflow_type, workflow.info().workflow_id
    elif about := getattr(record, "temporal_workflow", None):  # The SDK's own lines about a workflow.
        kind, name = about["workflow_type"], about["workflow_id"]
    else:
        return current_task.get()
    # The id of a handoff or a webhook is its task's, and two more parts.
    return str(name if kind == TASK_WORKFLOW else name.rsplit(":", 2)[0])


class _Fields(logging.Formatter):
    def fields(self, record: logging.LogRecord) -> dict[str, str]:
        try:
            message = record.getMessage()
        except Exception:  # Left to `logging`, the arguments would be printed unmasked.
            message = f"{record.msg} {record.args!r}"
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "task": _task(record),
            "message": mask(message, _secrets),
            "traceback": record.exc_info and mask(self.formatException(record.exc_info), _secrets),
        }
        return {name: value for name, value in fields.items() if isinstance(value, str)}


class _Json(_Fields):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self.fields(record)).replace("\x7f", "\\u007f")


class _Text(_Fields):
    def format(self, record: logging.LogRecord) -> str:
        fields = self.fields(record)
        task = f" [{fields['task']}]" if "task" in fields else ""
        lines = [f"{fields['time']} {fields['level']}{task} {fields['message']}"]
        if "traceback" in fields:
            # The traceback is indented, so that no text in an exception can pass for a log line.
            lines += [f"    {line}" for line in fields["traceback"].split("\n")]
        return "\n".join(map(_printable, lines))


def _printable(line: str) -> str:
    return line if line.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
