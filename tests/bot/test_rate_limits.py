"""The bot stays within GitHub's rate limits."""

import time
from datetime import UTC, datetime

import pytest

from outlast import Client, Outage
from outlast.bot.forges import open_forge
from outlast.bot.protocol import Cursor, Poll, Watch
from outlast.bot.repository import Repository
from outlast.bot.watcher import Watcher
from tests.bot.support import ONLY_GITHUB, bot_for, labelled_issue

pytestmark = [pytest.mark.acceptance, pytest.mark.parametrize(**ONLY_GITHUB)]
OPEN = range(1, 201)


async def test_a_poll_of_200_open_issues_costs_a_few_requests_and_misses_no_check(
    deployment, site, monkeypatch
):
    """The 200 workflows are stood in for by their memos."""
    monkeypatch.setattr("outlast.client.listing.rate_limit.RateLimit.wait", nothing)
    for number in OPEN:
        site.issues[labelled_issue(site, "")]["updated_at"] = f"2020-01-01T00:{number % 60:02}:00Z"
    watches = {n: Watch(tip=f"{n:040}", tip_since=datetime.now(UTC), is_busy=False) for n in OPEN}
    watcher, cursor, woken = (
        Watcher(Repository(bot_for(site), Client())),
        Cursor(poll_s=30, heartbeat_s=6),
        [],
    )

    async def followed():
        return watches

    async def wake(number, wake=None):
        woken.append(number)
        watches[number].seen = wake or watches[number].seen

    watcher._followed, watcher._wake = followed, wake
    await watcher.poll(Poll(cursor=cursor))
    assert woken == [*OPEN]
    site.fail_check(f"{3:040}", "tests", "")
    woken.clear()
    site.requests.clear()

    for _ in range(50):
        await watcher.poll(Poll(cursor=cursor))

    assert woken == [3]
    assert len(site.requests) <= 50 * 17  # At 120 polls an hour, that is 2,040 of GitHub's 5,000.
    assert sum(status == 304 for *_, status in site.requests) > 50 * 7


async def nothing(*_):
    pass


async def test_it_stops_before_the_limit_until_the_hour_is_over(site):
    forge, site.limit, site.used = open_forge(bot_for(site)), 100, 90
    issues = [labelled_issue(site, "") for _ in range(10)]

    with pytest.raises(Outage) as caught:
        for number in issues:
            await forge.issue(number)

    assert (site.used, len(site.requests)) == (98, 8)
    assert caught.value.retry_after == pytest.approx(site.resets_at - time.time(), abs=30)


async def test_it_waits_when_others_have_used_the_limit_up(site):
    forge, site.used = open_forge(bot_for(site)), site.limit

    for _ in range(3):
        with pytest.raises(Outage, match="no more requests"):
            await forge.default_branch()

    assert len(site.requests) == 1
