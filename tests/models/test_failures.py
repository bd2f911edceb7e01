import threading
import time
from email.utils import formatdate

import pytest

from outlast.core.errors import Error, Outage, OutlastError
from outlast.models.base import ContextOverflow
from outlast.testing import ScriptedModel, error, refuse, say
from tests.models.support import ask, canned, chunk, events, served_by


def failed(code):
    return {"type": "response.failed", "response": {"error": {"code": code}}}


async def failure(models, turn, api="responses", **fields):
    with ScriptedModel(turn) as server, pytest.raises((Outage, OutlastError)) as raised:
        await ask(models, served_by(server, api, **fields))
    assert server.request_count == 1
    return raised.value


@pytest.mark.parametrize(
    "turn",
    [
        *(error(status) for status in (408, 409, 429, 500, 503, 529)),
        error(400, headers={"x-should-retry": "true"}),
        say("a", "b").dropped(after=1),
        say("a").dropped(),
    ],
)
async def test_what_may_pass_is_an_outage_after_one_request(models, api, turn):
    assert isinstance(await failure(models, turn, api), Outage)


@pytest.mark.parametrize(
    ("turn", "kind"),
    [
        (error(400, "why"), "request_refused"),
        (error(403, "why"), "request_refused"),
        (error(404, "why"), "request_refused"),
        (error(500, "why", headers={"x-should-retry": "false"}), "request_refused"),
        (error(401, "why"), "bad_key"),
        (error(402, "why"), "no_quota"),
        (error(429, "why", code="insufficient_quota"), "no_quota"),
        (error(429, "why", code="project_spend_limit_exceeded"), "no_quota"),
        (error(400, "why", code="content_filter"), "model_refused"),
        (refuse("why"), "model_refused"),
    ],
)
async def test_what_cannot_mend_is_named_with_the_servers_words(models, api, turn, kind):
    raised = await failure(models, turn, api)
    assert (isinstance(raised, OutlastError), raised.kind) == (True, kind)
    assert raised.message.endswith(": why")


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, None),
        ({"Retry-After": "300"}, 300),
        ({"retry-after-ms": "1500", "Retry-After": "2"}, 1.5),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": "inf"}, None),
    ],
)
async def test_retry_after(models, headers, seconds):
    assert (await failure(models, error(429, headers=headers))).retry_after == seconds


async def test_retry_after_as_a_date(models):
    headers = {"Retry-After": formatdate(time.time() + 3600, usegmt=True)}
    assert 3400 < (await failure(models, error(503, headers=headers))).retry_after <= 3600


async def test_a_message_is_one_short_line_without_the_key(models, monkeypatch):
    monkeypatch.setenv("OWN_KEY", "sk-very-secret")
    turn = error(401, "Wrong key sk-very-secret\n\x1b[2J\ud800" + "x" * 100_000)
    message = (await failure(models, turn, api_key_env="OWN_KEY")).message
    assert "check OWN_KEY" in message
    assert "Wrong key [secret]" in message
    assert message.isprintable()
    assert len(message) < 800


async def test_silence_and_a_closed_port_are_outages(models):
    with ScriptedModel(say("a").after(threading.Event())) as server, pytest.raises(Outage, match="silent"):
        await ask(models, served_by(server, "chat", timeout_s=0.05))
    with pytest.raises(Outage, match=server.url):
        await ask(models, served_by(server, "chat"))


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, {"error": {"code": "context_length_exceeded", "message": "No."}}),
        (400, {"error": {"code": "string_above_max_length", "param": "input[2].output", "message": "No."}}),
        (400, {"error": {"code": 400, "type": "exceed_context_size_error", "message": "No."}}),
        (400, {"object": "error", "message": "This model's maximum context length is 4096 tokens."}),
        (400, {"error": {"message": "The prompt (length 9) is longer than the maximum model length of 8."}}),
        (400, {"error": {"message": "prompt is too long: 210000 tokens > 200000 maximum"}}),
        (400, [{"error": {"message": "The input token count (9) exceeds the maximum number allowed (8)."}}]),
        (500, {"error": "the input length exceeds the context length"}),
        (
            429,
            {
                "error": {
                    "code": "rate_limit_exceeded",
                    "message": "Request too large for gpt on TPM.",
                }
            },
        ),
        (413, "<html>nginx</html>"),
        (200, events({"error": {"code": 500, "message": "Context size has been exceeded."}})),
        (200, events({"type": "error", "code": "context_length_exceeded", "message": "No."})),
        (
            200,
            events(failed("context_length_exceeded")),
        ),
    ],
)
async def test_each_way_of_saying_too_long(models, status, body):
    with canned(body, status) as server, pytest.raises(ContextOverflow):
        await ask(models, served_by(server, "responses"))


def incomplete(reason):
    return {"type": "response.incomplete", "response": {"incomplete_details": {"reason": reason}}}


@pytest.mark.parametrize(
    ("api", "event", "kind"),
    [
        ("responses", failed("server_error"), "model_unavailable"),
        ("responses", {"type": "error", "code": "rate_limit_exceeded"}, "rate_limited"),
        ("responses", {"type": "error", "error": {"type": "insufficient_quota"}}, "no_quota"),
        ("responses", {"type": "error", "code": "invalid_image"}, "request_refused"),
        ("responses", incomplete("content_filter"), "model_refused"),
        ("responses", failed("cyber_policy"), "model_refused"),
        ("responses", {"error": {"code": "misalignment_policy_violation"}}, "model_refused"),
        ("responses", failed("data_residency_mismatch"), "request_refused"),
        ("messages", {"type": "error", "error": {"type": "rate_limit_error"}}, "rate_limited"),
        ("chat", chunk("content_filter"), "model_refused"),
        ("chat", chunk("error"), "model_unavailable"),
        ("chat", {"error": {"code": 400, "message": "No."}}, "request_refused"),
    ],
)
async def test_errors_inside_a_stream(models, api, event, kind):
    with canned(events(event)) as server, pytest.raises((Outage, OutlastError)) as raised:
        await ask(models, served_by(server, api))
    assert raised.value.kind == kind


async def test_a_web_page_in_place_of_a_stream_is_not_retried(models):
    with canned("<html>", content_type="text/html") as server, pytest.raises(OutlastError, match="/v1"):
        await ask(models, served_by(server, "chat"))


def from_gateway(code, raw):
    return {"error": {"code": code, "message": "Provider returned error", "metadata": {"raw": raw}}}


@pytest.mark.parametrize(
    ("status", "body", "kind", "cause"),
    [
        (200, {"error": {"code": 429, "message": "Slow down."}}, "rate_limited", "Slow down."),
        (200, {"error": {"code": "insufficient_quota", "message": "Pay."}}, "no_quota", "Pay."),
        (
            400,
            from_gateway(400, '{"error": {"message": "prompt is too long"}}'),
            "context_overflow",
            "prompt",
        ),
        (400, from_gateway(400, "Bad temperature."), "request_refused", "Bad temperature."),
        (400, {"error": {"message": "Your credit balance is too low."}}, "no_quota", "credit"),
        (400, [{"error": {"message": "API key not valid."}}], "bad_key", "not valid"),
        (500, {"error": {"message": "audio input is not supported"}}, "request_refused", "audio"),
    ],
)
async def test_the_body_decides_what_an_error_is(models, api, status, body, kind, cause):
    with canned(body, status, "application/json") as server, pytest.raises(Error, match=cause) as raised:
        await ask(models, served_by(server, api))
    assert raised.value.kind == kind


async def test_an_address_that_never_answered_is_called_so(models):
    with ScriptedModel("Hi.") as server, ScriptedModel("Hi.") as unused:
        await models.probe(served_by(server, "chat"))
        await ask(models, served_by(server, "chat"))
    with pytest.raises(Outage, match="No reply from"):
        await ask(models, served_by(server, "chat"))
    for attempt in (ask(models, served_by(unused, "chat")), models.probe(served_by(unused, "chat"))):
        with pytest.raises(Outage, match=r"has never answered.*base_url"):
            await attempt
