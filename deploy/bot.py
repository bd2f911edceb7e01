"""The app that `OUTLAST_APP=/deploy/bot.py` serves. The variables are explained in .env.example."""

import os

from outlast import Agent, Limits, PullRequests, ask_user

coder = Agent(
    "coder",
    tools=[ask_user],
    verify=os.environ.get("BOT_VERIFY") or None,
    ceiling=Limits(turns=500, tokens=30_000_000),
)
bot = PullRequests(
    os.environ.get("BOT_REPOSITORY", ""),
    agent=coder,
    token_env="BOT_TOKEN",
    app_id=os.environ.get("BOT_APP_ID") or None,
    forge=os.environ.get("BOT_FORGE") or "github",
    desk_url=os.environ.get("BOT_DESK_URL") or "http://127.0.0.1:8765",
)
