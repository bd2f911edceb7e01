"""The two ways in which work goes wrong: for good, or for now."""


class Error(Exception):
    """The base of Outlast's errors. `kind` names the error, and the one-line message says how to fix it."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return self.message


class OutlastError(Error):
    """An error that a retry cannot fix."""


class Outage(Error):
    """An error that may pass. Temporal retries the step, after `retry_after` seconds where that is given."""

    def __init__(self, kind: str, message: str, retry_after: float | None = None) -> None:
        super().__init__(kind, message)
        self.args = (kind, message, retry_after)
        self.retry_after = retry_after
