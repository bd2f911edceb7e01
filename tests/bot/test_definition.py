"""`PullRequests` in an app."""

import re
import sys

import pytest

from outlast import Agent, OutlastError, PullRequests, Secret
from outlast.agents.app import App
from outlast.bot.forges import open_forge
from tests.support.deployment import ROOT

URL = "https://github.com/acme/shop"


def bot(url=URL, **options):
    return PullRequests(url, **{"token_env": "FORGE_TOKEN"} | options)


@pytest.mark.parametrize("url", [URL, f"{URL}/", f"{URL}.git", "https://GitHub.com/acme/shop"])
def test_each_spelling_names_one_repository(url):
    assert (bot(url).name, bot(url).path, bot(url).folder) == ("github.com/acme/shop", "acme/shop", "shop")


@pytest.mark.parametrize(
    "options",
    [
        {"url": "acme/shop"},
        {"url": "https://github.com/acme"},
        {"url": f"{URL}/issues/1"},
        {"url": "http://example.com/acme/shop"},
        {"url": "https://ghp_secret@github.com/acme/shop"},
        {"token_env": "ghp_secret"},
        {"forge": "gitlab"},
        {"forge": "gitea", "app_id": 1},
        {"poll_s": 0},
        {"daily_cost": "5"},
        {"label": ""},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_without_showing_a_token(options):
    with pytest.raises(OutlastError, match=r"^PullRequests: ") as caught:
        bot(**options)

    assert "ghp_secret" not in str(caught.value)


@pytest.mark.parametrize("secret", ["FORGE_TOKEN", "SAME", Secret("FORGE_TOKEN", hosts=["github.com"])])
def test_an_agent_cannot_be_given_the_bots_token(secret, monkeypatch):
    monkeypatch.setenv("FORGE_TOKEN", "ghp_secret")
    monkeypatch.setenv("SAME", "ghp_secret")

    with pytest.raises(OutlastError, match="'helper' would get the bot's token"):
        App([bot(agent=Agent("lead", subagents=[Agent("helper", secrets=[secret])]))])


def test_a_missing_token_or_key_is_named(monkeypatch):
    with pytest.raises(OutlastError, match="needs the variable FORGE_TOKEN"):
        open_forge(bot())
    monkeypatch.setenv("FORGE_TOKEN", "ghp_secret")
    with pytest.raises(OutlastError, match="private key"):
        open_forge(bot(app_id=1))


def test_an_app_may_have_its_bots_in_a_list(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (source := tmp_path / "two_bots.py").write_text(
        "from outlast import Agent, PullRequests\n"
        "coder = Agent('coder')\n"
        "bots = [PullRequests(f'https://github.com/acme/{n}', agent=coder, token_env='T') for n in 'ab']\n"
        "first = bots[0]\n"
    )

    assert [each.name for each in App.load(str(source)).bots] == ["github.com/acme/a", "github.com/acme/b"]


def test_composes_app_loads_with_the_example_settings(monkeypatch):
    compose = (ROOT / "docker-compose.yml").read_text()
    for name, value in re.findall(r"(?m)^#(BOT_\w+)=(.*)", (ROOT / ".env.example").read_text()):
        assert f"{name}: ${{{name}:-}}" in compose
        monkeypatch.setenv(name, value.strip('"'))
    monkeypatch.setattr("sys.path", list(sys.path))

    app = App.load(str(ROOT / "deploy/bot.py"))

    assert [each.name for each in app.bots] == ["github.com/acme/shop"]
    assert app.agent("coder").verify == "cd shop && make test"
