"""The two ways in which work goes wrong: for good, or for now."""


class OutlastError(Exception):
    """A fault that retrying cannot mend. `kind` names it, and the one-line message says what will."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return self.message


class Outage(Exception):
    """A fault that may pass. Temporal retries the step, after `retry_after` seconds where that is given."""

    def __init__(self, kind: str, message: str, retry_after: float | None = None) -> None:
        super().__init__(kind, message, retry_after)
        self.kind = kind
        self.message = message
        self.retry_after = retry_after

    def __str__(self) -> str:
        return self.message
