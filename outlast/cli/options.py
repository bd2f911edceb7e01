"""Arguments and options that several commands share."""

import json
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import TypeAdapter, ValidationError
from typer import Argument, Option

from outlast.cli.ids import full_id
from outlast.cli.running import OptionGroup, errors_as_lines
from outlast.core.contracts import MAX_ATTEMPTS, Limits
from outlast.core.errors import OutlastError

MAX_PROMPT_BYTES = 64_000_000


def _full_id(given: str | None) -> str | None:
    with errors_as_lines():
        return given and full_id(given)


Task = Annotated[str, Argument(metavar="ID", help="The task's id, or a unique prefix.", callback=_full_id)]
AnyTask = Annotated[str | None, Argument(metavar="ID", help="Only this task's.", callback=_full_id)]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
By = Annotated[str | None, Option(metavar="NAME", help="Who, for the log. By default, your user name.")]
AgentName = Annotated[str | None, Option("--agent", metavar="NAME", help="The agent that takes the task.")]
NewId = Annotated[
    str | None, Option("--id", metavar="ID", help="The task's id. Given twice, it makes one task.")
]
AppOfTask = Annotated[
    str | None, Option("--app", metavar="APP", help="The app whose worker is to take the task.")
]
AppToServe = Annotated[
    str | None,
    Option("--app", metavar="APP", help="A file or module with agents, served while this command runs."),
]

MediaFiles = Annotated[
    list[str] | None,
    Option("--media", metavar="PATH", help="Show the model an image or a PDF with the text. Repeatable."),
]
Verify = Annotated[
    str | None, Option(metavar="COMMAND", help="A command that must pass before the task may complete.")
]
Attempts = Annotated[
    int,
    Option(
        metavar="N", min=1, max=MAX_ATTEMPTS, help="Try N ways at once; keep the first that passes verify."
    ),
]
Labels = Annotated[list[str] | None, Option("--label", metavar="KEY=VALUE", help="A label. Repeatable.")]

_LIMITS = "Limits"
_GENERAL = "The general agent"


@dataclass(frozen=True)
class LimitOptions(OptionGroup):
    max_turns: Annotated[int | None, Option(metavar="N", help="Model replies.", rich_help_panel=_LIMITS)] = (
        None
    )
    max_tokens: Annotated[
        int | None, Option(metavar="N", help="Input plus output.", rich_help_panel=_LIMITS)
    ] = None
    max_seconds: Annotated[
        float | None, Option(metavar="N", help="Working time.", rich_help_panel=_LIMITS)
    ] = None
    max_cost: Annotated[
        float | None, Option(metavar="N", help="Money, by the model's prices.", rich_help_panel=_LIMITS)
    ] = None

    def parse(self) -> Limits:
        try:
            return Limits(
                turns=self.max_turns, tokens=self.max_tokens, seconds=self.max_seconds, cost=self.max_cost
            )
        except ValidationError as error:
            raise OutlastError("bad_input", f"--max-{error.errors()[0]['loc'][0]} must be above 0") from None


@dataclass(frozen=True)
class GeneralOptions(OptionGroup):
    """The settings of the agent that is served when no app is named."""

    model: Annotated[
        str | None,
        Option("--model", metavar="NAME", help="By default, OUTLAST_MODEL.", rich_help_panel=_GENERAL),
    ] = None
    harness: Annotated[
        Literal["codex", "claude"] | None,
        Option(help="Let your own Codex or Claude Code do the work.", rich_help_panel=_GENERAL),
    ] = None
    network: Annotated[
        list[str] | None,
        Option(
            metavar="HOST",
            help="A host that its sandbox may reach, or `on` for all public ones. Repeatable.",
            rich_help_panel=_GENERAL,
        ),
    ] = None
    prepare: Annotated[
        list[str] | None,
        Option(
            metavar="COMMAND",
            help="Installs dependencies once; later tasks get the result. Repeatable.",
            rich_help_panel=_GENERAL,
        ),
    ] = None
    setup: Annotated[
        list[str] | None,
        Option(metavar="COMMAND", help="Runs in each new sandbox. Repeatable.", rich_help_panel=_GENERAL),
    ] = None
    image: Annotated[
        str | None,
        Option(metavar="NAME", help="A Docker or Modal image, or an E2B template.", rich_help_panel=_GENERAL),
    ] = None
    cloneable: Annotated[
        list[str] | None,
        Option(
            metavar="URL",
            help="A repository that a task's --git may name. Repeatable.",
            rich_help_panel=_GENERAL,
        ),
    ] = None

    def app_source(self, app: str | None) -> str | None:
        """The app to serve: the one that is named, or the general agent with these options."""
        values = {**asdict(self), "network": self.network and _network(self.network)}
        if not (given := {name: value for name, value in values.items() if value is not None}):
            return app
        if app:
            flag = f"--{next(iter(given))}"
            raise OutlastError("bad_input", f"{flag} is for the general agent; set it on the agents in {app}")
        return json.dumps(given)


def _network(values: list[str]) -> bool | list[str]:
    hosts = sorted({host for value in values for host in value.replace(",", " ").split()})
    for host in hosts:
        with suppress(ValidationError):
            switch = TypeAdapter(bool).validate_python(host)
            if len(hosts) > 1:
                raise OutlastError("bad_input", f"Give --network either hosts or `{host}`, not both")
            return switch
    return hosts


def json_value(what: str, text: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is no JSON number")

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise OutlastError("bad_input", f"{what} is not JSON: {error}") from None


def labels(given: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for label in given or ():
        key, equals, value = label.partition("=")
        if not (key and equals):
            raise OutlastError("bad_input", f"--label takes KEY=VALUE, such as team=search, not {label!r}")
        if found.setdefault(key, value) != value:
            raise OutlastError("bad_input", f"--label gives {key!r} two values")
    return found


def who(by: str | None) -> str:
    from outlast.storage.checkpoints.actions import Actor

    return by or Actor.user().name


def prompt(given: str | None, file: Path | None) -> str:
    if (given is None) == (file is None):
        raise OutlastError("bad_input", "Give one prompt: as an argument, with --prompt-file, or - for stdin")
    text = text_of(given) if given is not None else _read(file)
    if not text.strip():
        raise OutlastError("bad_input", "The prompt is empty")
    return text


def text_of(argument: str) -> str:
    return _read(None) if argument == "-" else argument


def _read(file: Path | None) -> str:
    source = file or "stdin"
    try:
        if file:
            with file.open("rb") as stream:
                data = stream.read(MAX_PROMPT_BYTES + 1)
        else:
            data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
        if len(data) > MAX_PROMPT_BYTES:
            raise OutlastError(
                "too_long", f"{source} is over {MAX_PROMPT_BYTES:,} bytes; attach it with --file"
            )
        if b"\0" in data:  # UTF-16 without a BOM would pass for UTF-8.
            raise UnicodeError
        return data.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except OSError as error:
        raise OutlastError("bad_input", f"Cannot read {source}: {error.strerror}") from None
    except UnicodeError:
        raise OutlastError("bad_input", f"{source} is not UTF-8 text; save it as UTF-8") from None
