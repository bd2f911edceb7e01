"""GitHub and Gitea, as far as the bot needs them."""

from outlast.agents.pull_requests import PullRequests
from outlast.bot.forges.base import Forge
from outlast.bot.forges.gitea import Gitea
from outlast.bot.forges.github import GitHub


def open_forge(bot: PullRequests) -> Forge:
    return GitHub(bot) if bot.forge == "github" else Gitea(bot)
