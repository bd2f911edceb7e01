"""Loading a project's app, and finding the project that a task belongs to."""

import json
import sysconfig
import traceback
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from outlast.cli import terminal
from outlast.core.errors import OutlastError
from outlast.core.projects import Project, is_general

if TYPE_CHECKING:
    from outlast.agents.app import App
    from outlast.agents.reloading import ReloadingApp
    from outlast.client import Client


def load_app(project: Project) -> "App":
    """Load the project's app. Whatever it raises becomes one line that names the place in the user's code."""
    from outlast.agents.app import App

    source = project.source or ""
    if not (project.file or is_general(source)) and ("/" in source or source.startswith(".")):
        raise OutlastError("bad_app", f"{source} is neither a .py file nor a module's name")
    try:
        with terminal.results_apart():
            return App.load(source or None, project.directory)
    except OutlastError:
        raise
    except (Exception, SystemExit) as error:
        not_theirs = ("<", f"{Path(__file__).parents[1]}/", f"{sysconfig.get_path('stdlib')}/importlib/")
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(not_theirs)]
        where = f" at {theirs[0].filename}:{theirs[0].lineno}" if theirs else ""
        raise OutlastError("bad_app", f"{source} raised {type(error).__name__}{where}: {error}") from None


def reloading(project: Project) -> "ReloadingApp":
    from outlast.agents.allowed_hosts import AllowedHosts
    from outlast.agents.reloading import ReloadingApp
    from outlast.core.settings import Settings

    source = project.source
    takes_hosts = source and is_general(source) and "hosts_of" in json.loads(source)
    hosts_file = AllowedHosts(Settings.load().home).file if takes_hosts else None
    return ReloadingApp(partial(load_app, project), reads=hosts_file)


def project_of(client: "Client", task: str) -> Project | None:
    """The task's project, found without Temporal. None if the task belongs to none yet. Blocking."""
    from outlast.client import stored
    from outlast.storage.checkpoints.task_store import TaskStore

    home = client.settings.home
    if name := stored.project_of(TaskStore(client.store, task)):
        return Project.load(home, name) or Project(name=name, source=None, directory=Path.cwd())
    return Project.noted_by_first_release(home, task)
