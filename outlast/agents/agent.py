"""An agent: instructions, a model, tools, and the rules that end its work."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, PydanticUserError, ValidationError

from outlast.agents.field_types import wrong_type
from outlast.agents.tools.builtin import handoff, shell
from outlast.agents.tools.callbacks import ABOUT_A_CALL, Callback, check_callback
from outlast.agents.tools.definition import AnyTool, Tool, Toolset
from outlast.agents.tools.network import request_network
from outlast.agents.tools.waits import delegate
from outlast.agents.tools.web_search import WebSearch
from outlast.core.contracts import Limits, explain
from outlast.core.errors import OutlastError
from outlast.harnesses import Harness
from outlast.manifests import Git, Manifest, Mount
from outlast.manifests.cloneable import grants
from outlast.manifests.mounts import stored_mount
from outlast.models.config import Model
from outlast.sandboxes.config import Sandbox
from outlast.sandboxes.network.secrets import Secret
from outlast.sandboxes.provider import Provider

DEFAULT_MAX_TURNS = 200


@dataclass(frozen=True)
class CodeConversation:
    """For models without tool calls: fenced Python and shell blocks in a reply run in the sandbox."""

    stop_word: str = "TERMINATE"
    max_auto_replies: int = 20
    """How often in a row Outlast answers the model with no word from a person."""


@dataclass(frozen=True, eq=False)
class Agent:
    name: str
    instructions: str | Callback | None = ""
    """Text, or a function that returns it before each model call. It may take `ctx` and `agent`."""
    _: KW_ONLY
    description: str = ""
    """Shown to agents that can hand off or delegate to this one."""
    model: Model | str | None = None
    harness: Harness | None = None
    """A program that runs the loop in the sandbox, such as `Codex()`. It brings its own sandbox tools."""
    tools: Sequence[AnyTool | Toolset] = ()
    """A built-in tool that is listed here, with other options, replaces the default one."""
    sandbox_tools: bool = True
    handoffs: Sequence["str | Agent"] = ()
    subagents: Sequence["str | Agent"] = ()
    """The agents that this one can `delegate` to."""
    deps: Any = field(default=None, repr=False)
    """Given to tools as `ctx.deps`. It stays on the worker."""
    output: type[BaseModel] | None = None
    """The type of the final result."""

    sandbox: Sandbox | str | type[Provider] | None = None
    secrets: Sequence[str | Secret] = ()
    """Worker variables for commands. A name gives them the value, and a `Secret` only a placeholder."""
    manifest: Manifest | None = None
    """How the workspace starts, when this agent is a task's first. A later agent's adds what is missing."""
    mountable: Sequence[str | Mount] = ()
    """`s3://` prefixes that a task's manifest may mount: read-only, unless given as a writable `Mount`."""
    cloneable: Sequence[str | Git] = ()
    """Repositories that a task's `git` may name. An address that ends in `/*` covers a whole folder."""

    input_guardrails: Sequence[Callback] = ()
    """Each sees the `text` of the prompt and of people's messages, and refuses with a reason or False."""
    guardrails: Sequence[Callback] = ()
    before_tool: Callback | None = None
    after_tool: Callback | None = None
    approval_timeout_s: float | None = None

    # A task's first agent sets the limits of the whole chain. A later one's also bound its own part.
    max_turns: int | None = None
    max_tokens: int | None = None
    max_seconds: float | None = None
    max_cost: float | None = None
    ceiling: Limits | None = None
    """The most that one task may use, over all its resumes. No caller can raise it."""

    verify: str | None = None
    """A command that must pass before the task may complete."""
    verify_rounds: int = 3
    verify_timeout_s: float = 1800
    protect: Sequence[str] = ()
    """Globs as in a `.gitignore`, from /workspace. A step that changes such a path is undone."""
    review: Sequence[str] | Callback = ()
    """Globs as for `protect`, or a predicate that takes the `change`. Such a step waits for approval."""
    code: CodeConversation | None = None
    human_input: Literal["never", "before_finishing", "always"] = "never"

    def __post_init__(self) -> None:
        try:
            problem = self._problem()
        except ValidationError as error:
            problem = explain(error)
        if problem:
            raise OutlastError("bad_agent", f"Agent {self.name!r}: {problem}")
        for role, callback, available in [
            ("instructions", self.instructions, {"ctx", "agent"}),
            *(("an input guardrail", guardrail, {"ctx", "text"}) for guardrail in self.input_guardrails),
            ("review", self.review, {"ctx", "change"}),
            ("the harness's needs_approval", self.harness and self.harness.needs_approval, ABOUT_A_CALL),
            ("before_tool", self.before_tool, ABOUT_A_CALL),
            ("after_tool", self.after_tool, {*ABOUT_A_CALL, "result"}),
            *(("a guardrail", guardrail, ABOUT_A_CALL) for guardrail in self.guardrails),
        ]:
            if callable(callback):
                check_callback(callback, f"Agent {self.name!r}: {role}", available)

    def _problem(self) -> str | None:
        if problem := wrong_type(self) or (wrong_type(self.code) if self.code else None):
            return problem
        _ = self.limits  # Raises for a limit that is not positive.
        for option in ("approval_timeout_s", "verify_rounds", "verify_timeout_s"):
            if (value := getattr(self, option)) is not None and not 0 < value < math.inf:
                return f"`{option}` must be above 0, and finite"
        if not re.fullmatch(r"\w[\w .-]{0,63}", self.name):
            return "a name is 1 to 64 letters, digits, spaces, dots, _ or -"
        for glob in (*self.protect, *self.review_globs):
            if not isinstance(glob, str) or not re.fullmatch(r"[^\s#].*", glob) or ".." in glob.split("/"):
                return f"{glob!r} in `protect` or `review` is no glob; give one such as 'repo/tests/**'"
        grants(self.cloneable)
        for url in (each for each in self.mountable if isinstance(each, str)):
            stored_mount("mount", Mount(url))
        for name in self.secret_names:  # The error quotes no name, since it may be the secret itself.
            if not name.isidentifier() or (name not in os.environ and name in os.environ.values()):
                return "`secrets` takes the names of variables, such as 'GH_TOKEN', and not their values"
        if self.verify and not self.verify.strip():
            return "`verify` is blank, so it would always pass"
        if self.output:
            try:
                self.output.model_json_schema()
            except PydanticUserError as error:
                return f"`output` has no JSON schema: {error.message}"
        names = [item.name for item in self.tools if isinstance(item, Tool)]
        if twice := {name for name in names if names.count(name) > 1}:
            return f"two tools are named {twice.pop()!r}"
        functions = [item.function for item in self.tools if isinstance(item, Tool)]
        for option, needs_it in (("handoffs", handoff), ("subagents", delegate)):
            if needs_it.function in functions and not getattr(self, option):
                return f"the tool `{needs_it.name}` needs `{option}`"
        has_shell = self.sandbox_tools or shell.function in functions
        if self.harness and (problem := self._problem_with(self.harness)):
            return problem
        if self.code and (not has_shell or self.code.max_auto_replies < 0):
            return "a code conversation needs the shell, and `max_auto_replies` must not be negative"
        if self.code and (self.handoffs or self.subagents or not self.code.stop_word.strip()):
            return "a code conversation needs a stop word, and has no tool with which to hand off or delegate"
        if self.sandbox_config.env.keys() & set(self.secret_names):
            return "a variable is in both `secrets` and the sandbox's `env`"
        if any(self.secret_names.count(secret.name) > 1 for secret in self.host_secrets):
            return "a `Secret` is in `secrets` twice; list it once, with all its hosts"
        if any(item.needs_approval is not True for item in self._network_requests):
            return "`request_network` always needs approval; list hosts that need none in `network`"
        return None

    def _problem_with(self, harness: Harness) -> str | None:
        if problem := wrong_type(harness):
            return f"{harness.title}: {problem}"
        if (
            self.code
            or not self.sandbox_tools
            or any(isinstance(t, Tool) and t.in_sandbox for t in self.tools)
        ):
            return (
                f"{harness.title} brings its own sandbox tools; gate them with the harness's `needs_approval`"
            )
        if self.after_tool:
            return f"`after_tool` cannot change what {harness.title}'s tools return; give your own an `after`"
        if isinstance(self.model, Model) and self.model.api not in (None, harness.api):
            return f"{harness.title} needs a model with the {harness.api} API"
        return None

    @property
    def limits(self) -> Limits:
        return Limits(
            turns=self.max_turns, tokens=self.max_tokens, seconds=self.max_seconds, cost=self.max_cost
        )

    @property
    def review_globs(self) -> Sequence[str]:
        return () if callable(self.review) else self.review

    @property
    def model_config(self) -> Model:
        model = self.model if isinstance(self.model, Model) else Model(self.model)
        return model.model_copy(update={"api": self.harness.api}) if self.harness else model

    @property
    def web_search(self) -> bool:
        return any(isinstance(item, WebSearch) for item in self.tools)

    @property
    def sandbox_config(self) -> Sandbox:
        return self.sandbox if isinstance(self.sandbox, Sandbox) else Sandbox(provider=self.sandbox)

    @property
    def secret_names(self) -> list[str]:
        return [each if isinstance(each, str) else each.name for each in self.secrets]

    @property
    def plain_secrets(self) -> list[str]:
        """The secrets that are given by name alone. Only their values may enter the sandbox."""
        return [each for each in self.secrets if isinstance(each, str)]

    @property
    def host_secrets(self) -> list[Secret]:
        return [each for each in self.secrets if isinstance(each, Secret)]

    @property
    def may_request_network(self) -> bool:
        return bool(self._network_requests)

    @property
    def may_use_network(self) -> bool:
        return bool(self.sandbox_config.network) or self.may_request_network

    @property
    def _network_requests(self) -> list[AnyTool]:
        own = [item for item in self.tools if isinstance(item, Tool)]
        return [item for item in own if item.function is request_network.function]

    @property
    def uses_sandbox(self) -> bool:
        own = any(isinstance(item, Tool) and item.in_sandbox for item in self.tools)
        return self.sandbox_tools or own or self.verify is not None

    @property
    def tool_names(self) -> tuple[str, ...]:
        """The names of the agent's own `tools`. An MCP server's are left out, since they come and go."""
        return tuple(item.name for item in self.tools if isinstance(item, Tool))

    @property
    def handoff_names(self) -> list[str]:
        return [target if isinstance(target, str) else target.name for target in self.handoffs]

    @property
    def subagent_names(self) -> list[str]:
        return [target if isinstance(target, str) else target.name for target in self.subagents]
