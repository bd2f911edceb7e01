"""`outlast doctor --live`: one tiny task through the user's own model, store, Temporal and sandbox."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from outlast.agents import prompts
from outlast.agents.agent import Agent
from outlast.agents.app import App
from outlast.agents.tools.builtin import shell
from outlast.client import Client
from outlast.core.contracts import Status
from outlast.core.error_kinds import TASK_ENDED
from outlast.core.errors import Error, OutlastError
from outlast.core.settings import Settings
from outlast.models.base import Tokens
from outlast.models.prices import listing_of
from outlast.sandboxes.registry import Providers
from outlast.service.worker import serving
from outlast.storage.stores import identify
from outlast.temporal.identity import deployment_id

MAX_TURNS = 6
MAX_TOKENS = 12_000
TIMEOUT_S = 600
"""A hosted sandbox may first have to build its image."""
CLEANUP_S = 30
_POLL_S = 0.1

# The sandbox makes the value up, so only a saved file can bring it to the next sandbox.
WRITE = "od -An -N8 -tx8 /dev/urandom > proof.txt"
READ = "cat proof.txt"
PROMPT = (
    f"This is a test of your tools. Call `shell` with the command `{WRITE}`. "
    f"When that has run, call `shell` with the command `{READ}`. Then reply with what it printed."
)


class LiveCheck:
    """The check has its own task queue and worker, so it touches no other task, and sends no webhook."""

    def __init__(self, like: Agent, settings: Settings) -> None:
        """The task takes its model and its kind of sandbox from `like`, and nothing else."""
        self._task = f"doctor-{secrets.token_hex(4)}"
        own = {"task_queue": self._task, "project": None, "webhook_url": None, "release_after_s": TIMEOUT_S}
        self._settings = settings.model_copy(update=own)
        self._client = Client(self._settings)
        plain = {"network": False, "setup": (), "prepare": ()}
        self._agent = Agent(
            "doctor",
            model=like.model_config.model_copy(update={"attempts": 3}),
            sandbox=like.sandbox_config.model_copy(update=plain),
            sandbox_tools=False,
            tools=[shell.with_options(needs_approval=lambda command: READ in command, timeout_s=60)],
            max_turns=MAX_TURNS,
            max_tokens=MAX_TOKENS,
        )

    def spending(self) -> str:
        """What the user is told before anything is spent."""
        model, config = self._agent.model_config, self._agent.sandbox_config
        cost = listing_of(model, self._settings).cost(Tokens(output=MAX_TOKENS))
        unit = "" if model.prices else " US dollars"
        price = "at an unknown price" if cost is None else f"which cost at most {cost:.4f}{unit}"
        return (
            f"The live task stops at {MAX_TOKENS:,} tokens of {model.name or self._settings.model}, {price}. "
            f"It also uses two {config.provider_name or self._settings.sandbox} sandboxes for about a minute."
        )

    async def run(self) -> str:
        """Returns what was proved, or raises an `Error` that says how far the task got."""
        async with serving(App([self._agent]), self._settings), self._started():
            try:
                async with asyncio.timeout(TIMEOUT_S):
                    usage = (await self._go_through()).usage
            except TimeoutError:
                status = await self._client.status(self._task)
                cause = status.retrying.why if status.retrying else status.doing
                raise _failed(f"it was still at step {status.step} after {TIMEOUT_S} s: {cause}") from None
        cost = "" if usage.cost is None else f", cost {usage.cost:.4f}"
        return (
            "a command ran, an approval was given, and a new sandbox had the lost one's file "
            f"({usage.turns} turns, {usage.tokens:,} tokens{cost}); the task is deleted"
        )

    async def _go_through(self) -> Status:
        client, task = self._client, self._task
        status = await self._until(lambda status: bool(status.approvals))
        if not status.approvals or "proof.txt" not in await client.entries(task):
            raise _failed("the model did not make the two calls that it was asked for; can it call tools?")
        proof = (await client.read_file(task, "proof.txt")).decode().strip()
        if not await self._destroy_sandboxes():
            raise _failed("its sandbox is not among those that the provider lists")

        before, decided = status.step, set[str]()
        while not status.ended:
            for approval in status.approvals:
                await client.approve(task, approval.id, by="outlast doctor")
                decided.add(approval.id)
            status = await self._until(lambda now: any(each.id not in decided for each in now.approvals))
        log = await client.log(task, first=before + 1)
        results = [message.full_text for entry in log for message in entry.messages if message.role == "tool"]
        if not (proof and any(proof in text and prompts.NEW_SANDBOX in text for text in results)):
            raise _failed("no command in a new sandbox printed the file that the first one wrote")
        return status

    async def _until(self, condition: Callable[[Status], bool]) -> Status:
        """The task's status once it meets the condition, or has completed."""
        while not ((status := await self._client.status(self._task)).ended or condition(status)):
            await asyncio.sleep(_POLL_S)
        if status.error:
            raise OutlastError(
                status.error.kind, f"The task failed after step {status.step}: {status.error.message}"
            )
        return status

    @asynccontextmanager
    async def _started(self) -> AsyncIterator[None]:
        await self._client.start(PROMPT, id=self._task)
        try:
            yield
        finally:
            try:
                await asyncio.wait_for(self._clean_up(), CLEANUP_S)
            except (Error, TimeoutError) as error:
                cause = str(error) or "timed out"
                raise _failed(f"{self._task} could not be removed ({cause}); use `outlast delete`") from None

    async def _clean_up(self) -> None:
        try:
            await self._client.cancel(self._task)
        except OutlastError as error:
            if error.kind != TASK_ENDED:
                raise
        await self._client.wait(self._task)
        await self._destroy_sandboxes()
        await self._client.delete(self._task)

    async def _destroy_sandboxes(self) -> int:
        """Destroy the sandboxes without telling the worker, as an outage would. Returns their number."""
        store, temporal = await asyncio.to_thread(identify, self._client.store), await self._client.temporal()
        deployment = deployment_id(store, temporal.namespace, self._settings.task_queue)
        config = self._agent.sandbox_config
        provider = Providers(self._settings, deployment, [config]).validated(config)
        found = await provider.list()
        for sandbox in found:
            await provider.destroy(sandbox.name)
        return len(found)


def _failed(problem: str) -> OutlastError:
    return OutlastError("live_check_failed", f"The task did not go through: {problem}")
