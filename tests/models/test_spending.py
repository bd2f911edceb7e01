"""Every request that may have been billed is charged, and priced if its model is known."""

import asyncio
import socket
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from outlast.core.errors import Outage, OutlastError
from outlast.core.settings import Settings
from outlast.models.base import BrokenReply, Tokens
from outlast.models.budget import Budget, OverBudget
from outlast.models.config import Model, Prices
from outlast.models.prices import listing_of
from outlast.testing import ScriptedModel, error, refuse, say
from tests.models.support import ask, canned, chunk, events, served_by

MILLION = 10**6


@pytest.fixture
def charges():
    return []


@pytest.mark.parametrize("turn", [say("x" * 400, "y").dropped(after=1), say("x" * 400) + refuse("No.")])
async def test_a_broken_or_declined_reply_is_charged(models, api, charges, turn):
    with ScriptedModel(turn) as server, pytest.raises((BrokenReply, OutlastError)):
        await ask(models, served_by(server, api), budget=Budget(charges.append))
    (usage,) = charges
    assert usage.input_tokens == server.requests[0].tokens
    assert usage.output_tokens >= 100


@pytest.mark.parametrize(
    ("status", "body", "is_billed"),
    [
        (503, "Down.", False),
        (200, events({"error": {"code": "rate_limit_exceeded"}}), False),
        (200, events({"error": {"code": "never_heard_of"}}), True),
        (200, events(chunk(content="a"), {"error": {"code": "rate_limit_exceeded"}}), True),
    ],
)
async def test_only_what_was_turned_away_is_free(models, charges, status, body, is_billed):
    with canned(body, status) as server, pytest.raises(Outage) as raised:
        await ask(models, served_by(server, "chat"), budget=Budget(charges.append))
    assert (isinstance(raised.value, BrokenReply), len(charges)) == (is_billed, is_billed)


async def test_a_closed_port_and_a_refused_request_are_free(models, api, charges):
    with ScriptedModel(error(400)) as server, pytest.raises(OutlastError):
        await ask(models, served_by(server, api), budget=Budget(charges.append))
    with pytest.raises(Outage) as raised:
        await ask(models, served_by(server, api), budget=Budget(charges.append))
    assert (isinstance(raised.value, BrokenReply), charges) == (False, [])


async def test_a_cancelled_request_is_charged_for_what_it_used(models, api, charges):
    started = asyncio.Event()
    with ScriptedModel(say("x" * 400, "y").paced(threading.Event())) as server:
        asking = ask(
            models, served_by(server, api), on_text=lambda _: started.set(), budget=Budget(charges.append)
        )
        running = asyncio.create_task(asking)
        await started.wait()
        running.cancel()
        await asyncio.wait([running])
    assert running.cancelled()
    assert [(usage.input_tokens, usage.output_tokens // 10) for usage in charges] == [
        (server.requests[0].tokens, 10)
    ]


@pytest.mark.parametrize(("limit", "left"), [("tokens", 2000), ("cost", 0.002)])
async def test_a_limit_cuts_an_endless_reply(models, api, charges, limit, left):
    with (
        ScriptedModel(say("x" * 400).endless().paced(0.001)) as server,
        pytest.raises(OverBudget, match=limit),
    ):
        model = served_by(server, api, prices=Prices(input=0, output=1))
        await ask(models, model, budget=Budget(charges.append, **{limit: left}))
    assert 2000 <= charges[0].output_tokens < 50_000


async def test_time_cuts_an_endless_reply_and_so_does_its_length_without_any_limit(models, charges):
    with ScriptedModel(say("x" * 200_000).endless()) as server, pytest.raises(OutlastError) as raised:
        await ask(models, served_by(server, "chat"), budget=Budget(charges.append))
    assert raised.value.kind == "endless_reply"
    with ScriptedModel(say("x").endless().paced(0.01)) as server, pytest.raises(OverBudget, match="seconds"):
        budget = Budget(charges.append, deadline=asyncio.get_running_loop().time() + 0.1)
        await ask(models, served_by(server, "chat"), budget=budget)
    assert len(charges) == 2


async def test_keep_alive_events_do_not_break_the_silence(models, api):
    idle = {"chat": chunk(content=""), "responses": {"type": "keepalive"}, "messages": {"type": "ping"}}[api]

    async def keep_alive(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        with suppress(ConnectionError):
            while not reader.at_eof():
                writer.write(f": still here\n\n{events(idle)}".encode())
                await writer.drain()
                await asyncio.sleep(0.01)
        writer.close()

    async with await asyncio.start_server(keep_alive, "127.0.0.1", 0, family=socket.AF_INET) as listener:
        server = SimpleNamespace(url=f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1")
        with pytest.raises(BrokenReply, match="silent"):
            await ask(models, served_by(server, api, timeout_s=0.1))


def listing(name, **fields):
    return listing_of(Model(name, **fields), Settings())


def test_known_models_are_priced_with_their_cache_writes_tiers_and_searches():
    claude = listing("claude-haiku-4-5")
    assert claude.context_window == 200_000
    assert claude.cost(Tokens(input=3 * MILLION, cached=MILLION, cache_write=MILLION, output=MILLION)) == 7.35
    assert claude.cost(Tokens(input=MILLION, cache_write=MILLION, cache_write_1h=MILLION, searches=100)) == 3
    luna = listing("gpt-6-luna")
    assert luna.cost(Tokens(input=100_000, cache_write=100_000)) == 0.0125
    assert luna.cost(Tokens(input=MILLION)) == 0.2
    assert luna.cost(Tokens(input=MILLION, service_tier="flex")) == 0.1


async def test_claudes_fast_mode_has_its_own_price(models):
    usage = {"input_tokens": 1000, "output_tokens": 100}
    costs = []
    for speed in ("standard", "fast"):
        body = {"content": [{"type": "text", "text": "Hi."}], "usage": usage | {"speed": speed}}
        with canned(body, content_type="application/json") as server:
            costs.append((await ask(models, served_by(server, "messages", "claude-opus-5-5"))).usage.cost)
    assert costs == [0.006, 0.012]


def test_the_server_decides_whose_price_list_applies():
    local, tokens = "http://localhost:8000/v1", Tokens(input=1000, output=1000)
    assert listing("gpt-6-luna", base_url=local).cost(tokens) == listing("gpt-6-luna").cost(tokens)
    assert listing("openai/gpt-oss-120b", base_url="https://api.groq.com/openai/v1").cost(tokens) > 0
    for name in ("gpt-oss-120b", "deepseek-chat", "mine"):
        unknown = listing(name, base_url=local)
        assert (unknown.cost(tokens), unknown.has_prices, unknown.context_window) == (None, False, 272_000)


def test_own_prices_beat_a_reported_cost_which_beats_the_list():
    tokens = Tokens(input=3 * MILLION, cached=MILLION, cache_write=MILLION, reported_cost=9)
    assert listing("gpt-6-luna").cost(tokens) == 9
    own = listing("gpt-6-luna", prices=Prices(input=1, output=0, cache_write=2), context_window=5)
    assert (own.cost(tokens), own.context_window) == (4, 5)
