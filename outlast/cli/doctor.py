"""Trying each part that a task needs, and saying how to fix those that fail."""

import asyncio
import re
import secrets
import shlex
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from outlast.cli import options
from outlast.cli.apps import load_app
from outlast.cli.running import Exit
from outlast.cli.services import AppSource
from outlast.cli.stack import Services, connected, new_client, warnings_only
from outlast.cli.terminal import line, note, out, result_json, show
from outlast.core.error_kinds import UNKNOWN_AGENT, WRONG_STORE
from outlast.core.errors import Error, OutlastError
from outlast.core.projects import Project
from outlast.core.queues import project_queue
from outlast.core.secrets import without_secrets
from outlast.core.text import mask, preview

if TYPE_CHECKING:
    from outlast.agents.agent import Agent
    from outlast.agents.app import App
    from outlast.storage.checkpoints.manifest import StoredMount
    from outlast.testing.fleet import Fleet

_MARKS = {"ok": ("✓", "green"), "failed": ("✗", "red"), "skipped": ("-", "dim")}


@dataclass(frozen=True)
class Finding:
    part: str
    outcome: Literal["ok", "failed", "skipped"]
    detail: str


class _Skipped(Exception):
    pass


async def doctor(
    app: AppSource = None,
    live: Annotated[
        bool, typer.Option("--live", help="Also run one tiny task with your model. It costs a few tokens.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Check the app, keys, store, sandbox, Temporal and workers."""
    with ExitStack() as held:
        examination = _Examination(app, held)
        findings = examination.findings
        for part, examine in examination.parts(live):
            try:
                finding = Finding(part, "ok", await examine())
            except Error as error:
                finding = Finding(part, "failed", str(error))
            except _Skipped as reason:
                finding = Finding(part, "skipped", str(reason))
            findings.append(finding := replace(finding, detail=examination.masked(finding.detail)))
            if not as_json:
                show(out, [line(_MARKS[finding.outcome], (f" {part:<9}", "bold"), finding.detail)])
    if as_json:
        result_json(findings)
    raise typer.Exit(Exit.FAILED if any(finding.outcome == "failed" for finding in findings) else Exit.OK)


def _mounts_of(agent: "Agent") -> "tuple[StoredMount, ...]":
    """The mounts in the agent's manifest, and those that it lets a task ask for."""
    from outlast.manifests import Mount
    from outlast.manifests.mounts import stored_mount

    own = agent.manifest.entries.items() if agent.manifest else ()
    granted = (
        (f"mountable-{number}", Mount(each) if isinstance(each, str) else each)
        for number, each in enumerate(agent.mountable)
    )
    return tuple(stored_mount(path, entry) for path, entry in [*own, *granted] if isinstance(entry, Mount))


class _Examination:
    def __init__(self, source: str | None, held: ExitStack) -> None:
        self._source, self._held, self._client = source, held, new_client()
        self._settings = self._client.settings
        self._loaded: App | None = None
        self._services: Services | None = None
        self.findings: list[Finding] = []

    def parts(self, live: bool) -> Iterator[tuple[str, Callable[[], Awaitable[str]]]]:
        yield "app", self._load  # The app decides whether there is a harness to try.
        yield from {
            "model": self._model,
            "store": self._store,
            "sandbox": self._sandbox,
            **({"harness": self._harness} if self._harnessed else {}),
            "temporal": self._temporal,
            "worker": self._worker,
            **({"live": self._live} if live else {}),
        }.items()

    def masked(self, text: str) -> str:
        """The text without secrets. People paste the report into issues, and an error may quote a key."""
        return without_secrets(mask(text, self._loaded.secret_values() if self._loaded else ()))

    @property
    def _app(self) -> "App":
        if self._loaded is None:
            raise _Skipped("needs the app")
        return self._loaded

    @property
    def _harnessed(self) -> "list[Agent]":
        return [agent for agent in self._loaded.agents.values() if agent.harness] if self._loaded else []

    async def _load(self) -> str:
        from outlast.engine.sandboxes.profile import secrets_of

        self._loaded = load_app(Project.of_app(self._source))
        for agent in self._loaded.agents.values():
            secrets_of(agent)
        return ", ".join(self._loaded.agents)

    async def _model(self) -> str:
        from outlast.models.client import Models

        models, agents = Models(self._settings), self._app.agents.values()
        try:
            for agent in agents:
                models.check(agent.model_config, web_search=agent.web_search)
            endpoints = [await models.probe(agent.model_config) for agent in agents]
        finally:
            await models.close()
        names = (
            f"{agent.harness.title}'s default" if agent.harness and not agent.model_config.name else None
            for agent in agents
        )
        found = {
            f"{name or each.model} at {each.address}" for name, each in zip(names, endpoints, strict=True)
        }
        return f"{', '.join(sorted(found))} (it answers; no reply was asked for)"

    async def _store(self) -> str:
        from outlast.storage.stores import identify

        store, key = self._client.store, f"doctor/{secrets.token_hex(8)}"

        def try_it() -> None:
            identify(store)
            try:
                if (
                    not store.create(key, b"first")
                    or store.create(key, b"second")
                    or store.get(key) != b"first"
                ):
                    message = (
                        f"{store.url} ignores If-None-Match, which checkpoints need; use R2, S3 or MinIO"
                    )
                    raise OutlastError("bad_store", message)
                if key not in (found.key for found in store.list("doctor/")):
                    message = f"{store.url} does not list what was written to it; check AWS_ENDPOINT_URL"
                    raise OutlastError("bad_store", message)
            finally:
                store.delete([key])

        await asyncio.to_thread(try_it)
        return store.url

    async def _sandbox(self) -> str:
        from outlast.engine.housekeeping import validated_providers
        from outlast.engine.sandboxes.profile import profile_of
        from outlast.sandboxes.registry import Providers

        if not (agents := [agent for agent in self._app.agents.values() if agent.uses_sandbox]):
            raise _Skipped("no agent uses one")
        providers = Providers(self._settings, "doctor", (agent.sandbox_config for agent in agents))
        for provider in validated_providers(providers, agents):
            await provider.check()
        kinds = {(profile_of(agent, self._settings), _mounts_of(agent)): agent for agent in reversed(agents)}
        for agent in kinds.values():
            try:
                await self._run_a_command(agent)
            except Error as error:
                raise OutlastError(error.kind, f"Agent {agent.name!r}: {error}") from None
        return ", ".join(sorted(providers.opened))

    async def _run_a_command(self, agent: "Agent") -> None:
        """Try the agent's sandbox with its mounts. Its `setup` is left out, as that needs a task's files."""
        from outlast.engine.sandboxes.profile import environment_of
        from outlast.manifests.mounts import bucket_mounts

        environment_of(agent, self._settings, ())  # This raises if a certificate cannot be read.
        mounts = await asyncio.to_thread(bucket_mounts, _mounts_of(agent))
        async with aclosing(self._fleet(agent)) as fleet:
            outcome = await (await fleet.start(mounts=mounts)).run("true")
        if not outcome.ok:
            raise OutlastError("bad_sandbox", f"its sandbox cannot run a command: {outcome.text}")

    def _fleet(self, agent: "Agent") -> "Fleet":
        from outlast.temporal.identity import deployment_id
        from outlast.testing.fleet import Fleet

        # Every run of `doctor` has the same deployment id, so it removes the sandboxes of a killed run.
        return Fleet(agent.sandbox_config, deployment_id(str(self._settings.home), "", "doctor"))

    async def _harness(self) -> str:
        """Runs each harness in its agent's sandbox, with no network, to ask for its version."""
        from outlast.engine.sandboxes.profile import program_paths, shown_programs

        found = set()
        for agent in self._harnessed:
            assert agent.harness
            title, tested = agent.harness.title, agent.harness.tested_version
            paths = (re.sub("^'~/", "~/'", shlex.quote(path)) for path in program_paths(agent))
            script = f'for p in {" ".join(paths)}; do command -v "$p" >/dev/null && exec "$p" --version; done'
            async with aclosing(self._fleet(agent)) as fleet:
                box = await fleet.start(programs=shown_programs(agent), network=False)
                outcome = await box.run(f"{script}; echo it was not found; exit 127")
            if outcome.exit_code == 127 and (agent.sandbox_config.prepare or agent.sandbox_config.setup):
                found.add(f"{title} is not there before `prepare` and `setup`, so it was not tried")
            elif outcome.ok and (version := re.search(r"\d+\.\d+\.[\w.-]+", outcome.text)):
                remark = "tested" if version[0] == tested else f"not tested; {tested} is"
                found.add(f"{title} {version[0]} ({remark})")
            else:
                fix = "Install it where the worker runs, or in the sandbox's image."
                problem = f"Agent {agent.name!r} cannot run {title}: {preview(outcome.text, 200)}. {fix}"
                raise OutlastError("missing_program", problem)
        return ", ".join(sorted(found))

    async def _temporal(self) -> str:
        services = self._held.enter_context(connected())
        await services.client.has_worker()  # Fails on a wrong namespace or key, which connecting does not.
        self._services, client = services, await services.client.temporal()
        kind = "embedded, " if services.server else ""
        return f"{kind}{client.service_client.config.target_host}, namespace {client.namespace}"

    async def _worker(self) -> str:
        from outlast.storage.stores import identify

        if self._services is None:
            raise _Skipped("needs Temporal")
        client, shared = self._services.client, self._settings.task_queue
        is_projects = self._services.server and self._source
        queue = project_queue(shared, Project.of_app(self._source).name) if is_projects else shared
        if not (workers := await client.workers(queue)):
            if await client.has_worker(queue):
                message = f"No worker answers on the task queue {queue!r}, though Temporal lists one"
                raise OutlastError("no_worker", f"{message}: it is dead, frozen, or of release 0.1")
            if self._services.server:
                raise _Skipped("none is running; `outlast run` brings its own")
            raise OutlastError(
                "no_worker", f"No worker serves the task queue {queue!r}; run `outlast worker`"
            )

        store = await asyncio.to_thread(identify, client.store)
        if not (ours := [worker for worker in workers if store.startswith(worker.store)]):
            message = f"Its workers have another store, {workers[0].store_url}; check OUTLAST_STORE"
            raise OutlastError(WRONG_STORE, message)
        served = {agent.name for worker in ours for agent in worker.agents}
        if self._source and self._loaded and (missing := sorted(self._loaded.agents.keys() - served)):
            raise OutlastError(
                UNKNOWN_AGENT, f"No worker has {', '.join(missing)}; restart them with this app"
            )
        return f"{len(ours)} serving {', '.join(sorted(served))} on the task queue {queue!r}"

    async def _live(self) -> str:
        from outlast.cli.live_check import LiveCheck

        # The live task brings its own worker.
        if failed := [
            each.part for each in self.findings if each.outcome == "failed" and each.part != "worker"
        ]:
            raise _Skipped(f"needs the {failed[0]}; nothing was spent")
        check = LiveCheck(self._app.agent(None), self._settings)
        note(check.spending())
        with warnings_only():
            return await check.run()
