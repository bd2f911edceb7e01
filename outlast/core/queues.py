"""The names of a deployment's task queues.

`outlast` is shared, `outlast::agents-1f3a…` is one project's, and `outlast@5c2e…` is one worker's own.
"""

_PROJECT_MARK = "::"


def project_queue(shared: str, project: str | None) -> str:
    return f"{shared}{_PROJECT_MARK}{project}" if project else shared


def shared_queue(queue: str) -> str:
    """The shared queue that a project's queue belongs to. The shared queue itself is returned as it is."""
    return queue.partition(_PROJECT_MARK)[0]


def project_of_queue(queue: str) -> str | None:
    return queue.partition(_PROJECT_MARK)[2] or None


def holder_queue(queue: str, worker: str) -> str:
    """The queue that only this worker polls."""
    return f"{shared_queue(queue)}@{worker}"


def bot_queue(queue: str, repository_url: str) -> str:
    """The queue of a repository's `PullRequests`, and also the id of the workflow that watches it.

    Only the workers that serve that repository poll this queue, so no older release gets the bot's work.
    """
    return f"{shared_queue(queue)}/{repository_name(repository_url)}"


def repository_name(url: str) -> str:
    """One spelling for all addresses of a repository."""
    return url.partition("://")[2].removesuffix("/").removesuffix(".git").lower()
