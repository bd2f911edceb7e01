"""What the bot's workflows and activities say to each other.

An issue can be open for months, so a new field needs a default, and no field is renamed.
"""

from datetime import datetime

from pydantic import BaseModel

from outlast.core.contracts import State, WorkspaceRef

ISSUE_WORKFLOW = "BotIssue"
REPOSITORY_WORKFLOW = "BotRepository"
WAKE_SIGNAL = "wake"
WATCH_MEMO = "watch"
BRANCH_MOVED = "branch_moved"


class Note(BaseModel):
    """Something for the model to read: a comment, a review or a failed check, without any hidden markup."""

    id: str
    by: str
    text: str


class Notice(BaseModel):
    """A comment of the bot's. One with the same id is posted once."""

    id: str
    text: str


class Progress(BaseModel):
    """All that an issue's workflow remembers. The store has a copy, for when the issue is opened again."""

    number: int
    heartbeat_s: float
    pull: int | None = None
    synced: str | None = None
    """The commit that the bot last pushed, or last merged into the task."""
    has_unreported_push: bool = False
    handled: set[str] = set()
    """The ids of the notes that were passed on or ignored, and of the notices that were posted."""
    check_rounds: int = 0
    """How often failed checks have continued the task since a person last wrote."""


class Thread(BaseModel):
    """What the forge has now for an issue and its pull request, less what has been handled."""

    is_over: bool = False
    """The issue or its pull request is closed or merged, or nobody who may write has asked for the bot."""
    farewell: Notice | None = None
    """The reply to someone who has mentioned the bot on the issue since its pull request was closed."""
    request: Note | None = None
    """The prompt, by the person who asked, if the task has yet to be started."""
    pull: int | None = None
    tip: str | None = None
    """The branch's commit."""
    notes: list[Note] = []
    has_more_notes: bool = False
    failed_checks: list[Note] = []
    may_fix_checks: bool = True
    handled: set[str] = set()
    """More for `Progress.handled`, such as the comments of people who may not write."""


class TaskNow(BaseModel):
    state: State
    step: int
    is_idle: bool = False
    """The task has ended, or waits for an answer. At other times, a message may reach a sub-agent instead."""
    notices: list[Notice] = []
    """What the thread should know: questions, approvals, or that the task has stopped."""

    @property
    def report_id(self) -> str:
        return f"report-{self.step}"


class Message(BaseModel):
    """One message for an issue's task."""

    number: int
    notes: list[Note]
    merge_from: str | None = None
    merge_to: str | None = None
    """If set, people's commits up to this one are merged into the workspace first."""


class Comment(BaseModel):
    on: int
    notice: Notice


class Pushed(BaseModel):
    commit: str | None
    left_out: str
    """The paragraph of the report that names the changes that were not pushed. Empty if there are none."""


class Report(BaseModel):
    number: int
    id: str
    step: int
    pull: int | None
    commit: str | None
    is_new_commit: bool
    left_out: str


class Push(BaseModel):
    workspace: WorkspaceRef
    branch: str
    after: str | None = None
    """The commit whose changes the task has. If the branch is anywhere else, nothing is pushed."""


class Wake(BaseModel):
    """Tells an issue's workflow to look again. Each field is a hash of what the watcher saw."""

    task: str | None = None
    checks: str | None = None


class Watch(BaseModel):
    """The memo by which an issue's workflow tells the watcher what to look out for."""

    seen: Wake = Wake()
    tip: str | None = None
    tip_since: datetime | None = None
    is_busy: bool = True
    is_held: bool = False
    """The issue has work that waits until the daily limits allow it."""


class Cursor(BaseModel):
    """All that a repository's workflow remembers."""

    poll_s: float
    heartbeat_s: float
    since: datetime | None = None
    """The time, by the forge's clock, from which the next poll asks for changes."""
    seen: dict[int, datetime] = {}
    """The issues that were updated since then, and have been dealt with."""
    waiting: list[int] = []
    """The issues that wait for their turn to start."""
    turn: int = 0
    """Where the rotation stands through the older commits whose checks are read."""
    idle_polls: int = 0


class Poll(BaseModel):
    cursor: Cursor
    asks_forge: bool = True
    commits: list[str] | None = None
    """For an early poll, the commits that webhooks have named. Only their checks are read."""
