"""Reading an issue and its pull request. Text from the forge reaches a model only through this file."""

import asyncio
import re

from outlast.bot import texts
from outlast.bot.branch import tip_of
from outlast.bot.forges.base import FailedCheck, Issue, Post
from outlast.bot.markup import visible_text, without_invisible
from outlast.bot.protocol import Note, Progress, Thread
from outlast.bot.repository import Repository
from outlast.core.text import clip, digest

MAX_NOTES_BYTES = 300_000
"""The size of one message, which passes through Temporal. The notes that do not fit come in the next."""
MAX_CHECKS = 10
MAX_CHECK_CHARACTERS = 8000
WITHHELD = "withheld"
"""The id of a request whose issue was written by someone who may not write."""

_LOG_DECORATION = re.compile(r"^\ufeff?\d{4}-\d\d-\d\dT[\d:.]+Z |\x1b\[[0-9;]*m", re.MULTILINE)


async def read_thread(repository: Repository, progress: Progress, has_task: bool) -> Thread:
    forge, number, branch = repository.forge, progress.number, repository.branch(progress.number)
    issue = await forge.issue(number)
    if not (issue and issue.is_open):
        return Thread(is_over=True)
    pull = await (forge.pull(progress.pull) if progress.pull else forge.pull_of(branch))
    posts = await forge.comments(number)
    if pull and not pull.is_open:
        for post in reversed(await _new_posts(repository, Thread(), progress, posts)):
            if await repository.asks_for_bot(post.author, post.body):
                return Thread(is_over=True, farewell=texts.pull_is_closed(pull.number, post.id))
        return Thread(is_over=True)
    if pull:
        posts += [*await forge.comments(pull.number), *await forge.reviews(pull.number)]

    thread = Thread(pull=pull.number if pull else None)
    thread.may_fix_checks = progress.check_rounds < repository.bot.check_rounds
    new = await _new_posts(repository, thread, progress, sorted(posts, key=lambda post: post.at))
    if not has_task:
        if not (asker := await _asker(repository, issue, new)):
            return Thread(is_over=True)
        thread.request = await _request(repository, issue, asker)
    await asyncio.to_thread(_add_notes, thread, new)
    if has_task:
        thread.tip = await asyncio.to_thread(tip_of, await repository.git(), branch)
    if pull and thread.tip:
        thread.failed_checks = await _failed_checks(repository, thread.tip, progress.handled)
    return thread


async def _new_posts(
    repository: Repository, thread: Thread, progress: Progress, posts: list[Post]
) -> list[Post]:
    """The new posts by people who may write. Others, and the bot's own, go into `thread.handled`."""
    notices = {post: id for post in posts if (id := await repository.notice_id(post))}
    thread.handled = set(notices.values()) - progress.handled
    new = []
    for post in posts:
        if post not in notices and post.id not in progress.handled:
            if await repository.forge.may_write(post.author):
                new.append(post)
            else:
                thread.handled.add(post.id)
    return new


def _add_notes(thread: Thread, posts: list[Post]) -> None:
    size = 0
    for post in posts:
        if size > MAX_NOTES_BYTES:
            thread.has_more_notes = True
        elif text := visible_text(post.body):
            said = texts.said(post.author, without_invisible(post.action), clip(text, MAX_NOTES_BYTES // 3))
            thread.notes.append(Note(id=post.id, by=post.author, text=said))
            size += len(said.encode())
        else:
            thread.handled.add(post.id)


async def _asker(repository: Repository, issue: Issue, writers_posts: list[Post]) -> str | None:
    """The person who may write, and who labelled the issue or mentioned the bot."""
    forge, label = repository.forge, repository.bot.label
    if label.lower() in issue.labels:
        for labeller in (await forge.labellers(issue.number, label))[-1:]:
            if await forge.may_write(labeller):
                return labeller
    if await repository.asks_for_bot(issue.author, issue.body):
        return issue.author
    for post in writers_posts:
        if await repository.asks_for_bot(post.author, post.body):
            return post.author
    return None


async def _request(repository: Repository, issue: Issue, asker: str) -> Note:
    number, folder = issue.number, repository.bot.folder
    if not await repository.forge.may_write(issue.author):
        return Note(id=WITHHELD, by=asker, text=texts.prompt(number, folder, None, ""))
    body = clip(await asyncio.to_thread(visible_text, issue.body), MAX_NOTES_BYTES // 3)
    return Note(id="issue", by=asker, text=texts.prompt(number, folder, without_invisible(issue.title), body))


async def _failed_checks(repository: Repository, commit: str, handled: set[str]) -> list[Note]:
    """A note for each newly failed check. One that fails again on the same commit is not told again."""
    failed = await repository.forge.failed_checks(commit)
    by_id = {f"check-{digest(f'{commit} {check.name}', 16)}": check for check in failed}
    new = [(id, check) for id, check in by_id.items() if id not in handled]
    return [
        Note(
            id=id,
            by="checks",
            text=texts.check_failed(
                without_invisible(check.name),
                commit,
                await _output(repository, check) if n < MAX_CHECKS else "",
            ),
        )
        for n, (id, check) in enumerate(new)
    ]


async def _output(repository: Repository, check: FailedCheck) -> str:
    """The check's summary, and its log up to the last error. The rest is only the job's clean-up."""
    log = await repository.forge.log_of(check)
    if (error := log.rfind("##[error]")) >= 0:
        log = log[:error] + log[error:].partition("\n")[0]
    end = _LOG_DECORATION.sub("", log[-4 * MAX_CHECK_CHARACTERS :])[-MAX_CHECK_CHARACTERS:]
    # A summary may be Markdown or a program's plain output, in which `<module>` is no tag.
    summary = re.sub(r"(?s)<!--.*?(-->|\Z)", "", clip(check.summary, MAX_CHECK_CHARACTERS))
    return without_invisible(f"{summary}\n{end}").strip()
