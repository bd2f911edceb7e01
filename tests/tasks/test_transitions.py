"""The state machine, rule by rule, with no server."""

import pytest
from pydantic import BaseModel, Field

from outlast import Agent, CodeConversation
from outlast.agents import prompts
from outlast.agents.app import App
from outlast.core.contracts import Usage
from outlast.core.conversation import Reply, ToolCall, ToolResult, UserMessage
from outlast.engine import transitions
from outlast.storage.checkpoints.checkpoint import CallResult
from outlast.storage.checkpoints.state import Pending, TaskState, Transfer

PLAIN = Agent("a")
CODE = Agent("a", code=CodeConversation(stop_word="FINISHED", max_auto_replies=2))
OK, FAILED = CallResult(text="fine"), CallResult(text="broken", is_error=True)
SAID = UserMessage(text="More.", source="person")


def begun(agent=PLAIN, **fields):
    return transitions.take_over(agent, TaskState(agent=agent.name, next="model", nonce="")).but(**fields)


def pending(count, source="call"):
    return tuple(Pending(source=source, index=index, summary="") for index in range(count))


def calling(*arguments):
    return Reply(calls=[ToolCall(id=f"c{n}", name="t", arguments=each) for n, each in enumerate(arguments)])


def answered(agent, text, **fields):
    return transitions.after_reply(agent, begun(agent, **fields), Reply(text=text), [])


def results(state, *given, agents=(PLAIN,), reply=None):
    """The state after each of the results in turn, and all their messages."""
    reply, messages = reply or calling(*["{}"] * len(given)), []
    for result in given:
        state, added = transitions.after_result(App(agents), state, reply, result)
        messages += added
    return state, messages


def texts(messages):
    return [message.text for message in messages]


# After a reply


def test_text_alone_is_the_answer():
    state, messages = answered(PLAIN, "42")
    assert (state.next, state.answer, messages) == ("done", ("42",), ())


def test_calls_come_next_and_withdraw_an_earlier_answer():
    state, _ = transitions.after_reply(PLAIN, begun(answer=("old",)), calling("{}"), pending(1))
    assert (state.next, state.pending, state.answer) == ("tool", pending(1), None)


@pytest.mark.parametrize(
    ("reply", "note"),
    [
        (Reply(text=" \n"), prompts.EMPTY_REPLY),
        (Reply(text="The answer is", cut_off=True), prompts.CUT_OFF_REPLY),
        (Reply(text="Let me look.", unfinished="commentary"), prompts.ONLY_COMMENTARY),
        (Reply(text="Calling.", rejection="bad JSON"), prompts.call_rejected("bad JSON")),
    ],
    ids=["empty", "cut off", "commentary", "rejected"],
)
def test_a_reply_that_is_no_answer_gets_a_note(reply, note):
    state, messages = transitions.after_reply(PLAIN, begun(), reply, [])
    assert (state.next, state.answer, texts(messages)) == ("model", None, [note])


def test_a_reply_that_the_server_paused_goes_on_with_no_note_and_no_person():
    agent = Agent("a", human_input="always")
    state, messages = transitions.after_reply(agent, begun(agent), Reply(unfinished="paused"), [])
    assert (state.next, messages) == ("model", ())


class Report(BaseModel):
    line_count: int = Field(alias="lineCount")


@pytest.mark.parametrize(
    "text", ['{"lineCount": 3}', ' ```json\n{"lineCount": 3}\n```\n', '```\n{"lineCount": 3}```']
)
def test_a_typed_answer_is_json_under_its_aliases(text):
    assert answered(Agent("a", output=Report), text).state.answer == ({"lineCount": 3},)


def test_a_typed_answer_that_does_not_fit_is_asked_for_again():
    state, [note] = answered(Agent("a", output=Report), '{"lineCount": "many"}')
    assert (state.next, state.answer) == ("model", None)
    assert "lineCount: Input should be a valid integer" in note.text


@pytest.mark.parametrize("ending", ["FINISHED", "**FINISHED**", "`FINISHED`.\n"])
def test_the_stop_word_ends_a_code_conversation_and_is_left_out(ending):
    assert answered(CODE, f"It is 42. {ending}").state.answer == ("It is 42.",)


@pytest.mark.parametrize("text", ["I will say FINISHED when I am done.", "It is UNFINISHED", "Thank you!"])
def test_the_stop_word_counts_only_as_the_last_word(text):
    state, messages = answered(CODE, text)
    assert (state.next, state.auto_replies, texts(messages)) == ("model", 1, [prompts.no_code("FINISHED")])


def test_a_code_conversation_fails_at_its_cap_on_automatic_replies():
    assert answered(CODE, "Thanks!", auto_replies=1).state.next == "model"
    state, _ = answered(CODE, "Thanks!", auto_replies=2)
    assert (state.next, state.failure.kind) == ("failed", "auto_reply_limit")


def test_with_human_input_the_cap_asks_a_person():
    state, _ = answered(Agent("a", code=CODE.code, human_input="before_finishing"), "Thanks!", auto_replies=2)
    assert (state.next, state.auto_replies, state.failure) == ("input", 0, None)


def test_only_a_code_conversation_has_that_cap():
    assert answered(PLAIN, "", auto_replies=1000).state.next == "model"


@pytest.mark.parametrize(
    ("human_input", "after_calls", "after_answer"),
    [("never", "tool", "done"), ("before_finishing", "tool", "input"), ("always", "input", "input")],
)
def test_human_input_says_what_is_held_back(human_input, after_calls, after_answer):
    agent = Agent("a", human_input=human_input)
    assert transitions.after_reply(agent, begun(agent), calling("{}"), pending(1)).state.next == after_calls
    assert answered(agent, "42").state.next == after_answer


# After a result


def test_results_go_to_their_calls_in_order_and_then_to_the_model():
    assert results(begun(pending=pending(2)), FAILED)[0].next == "tool"
    state, messages = results(begun(pending=pending(2)), FAILED, OK)
    assert state.next == "model"
    assert messages == [
        ToolResult(call_id="c0", text="broken", is_error=True),
        ToolResult(call_id="c1", text="fine"),
    ]


def test_notices_from_between_two_calls_are_told_once():
    state = begun(pending=pending(2), notices=("between",))
    _, messages = results(state, OK.but(notices=("own",)), OK)
    assert [message.notices for message in messages] == [("between", "own"), ()]


def test_a_result_brings_its_usage_answer_event_and_hosts():
    state = begun(
        pending=pending(1), usage=Usage(turns=1), answers=(1,), events_read={"a": 1}, granted_hosts=("x",)
    )
    state, _ = results(
        state, OK.but(usage=Usage(turns=2), answer=3, event=("b", 4), granted_hosts=("y", "x"))
    )
    assert (state.usage.turns, state.answers, state.granted_hosts) == (3, (1, 3), ("x", "y"))
    assert state.events_read == {"a": 1, "b": 4}


def test_the_last_three_warnings_are_kept():
    state, _ = results(begun(pending=pending(1), warnings=("1", "2")), OK.but(warnings=("3", "4")))
    assert state.warnings == ("2", "3", "4")


def test_the_third_failure_of_one_call_is_pointed_out():
    reply = calling("same", "other", "same", "same")
    _, messages = results(begun(pending=pending(4)), *[FAILED] * 4, reply=reply)
    assert [message.notices for message in messages] == [(), (), (), (prompts.repeated_failure(3),)]


def test_a_call_that_works_forgives_earlier_failures():
    _, messages = results(begun(pending=pending(4)), FAILED, FAILED, OK, FAILED)
    assert not any(message.notices for message in messages)


def test_only_the_latest_failing_calls_are_remembered():
    state, _ = results(begun(pending=pending(20)), *[FAILED] * 20, reply=calling(*map(str, range(20))))
    assert len(state.failing_calls) == transitions.MAX_FAILING_CALLS


def test_a_failed_code_block_skips_the_rest():
    state, messages = results(begun(CODE, pending=pending(3, "code")), OK, FAILED, agents=[CODE])
    assert (state.next, state.pending) == ("model", ())
    assert texts(messages) == [prompts.code_output("fine", True), prompts.code_output("broken", False)]


# Checks


CHECKED = Agent("a", verify="make test", verify_rounds=2)


def test_an_answer_stands_once_every_check_has_passed():
    state = transitions.with_check(CHECKED, begun(CHECKED), "make lint")
    state, _ = transitions.after_reply(CHECKED, state, Reply(text="42"), [])
    assert [call.summary for call in state.pending] == ["verify: make test", "verify: make lint"]
    assert results(state, OK, agents=[CHECKED])[0].next == "tool"
    state, _ = results(state, OK, OK, agents=[CHECKED])
    assert (state.next, state.answer) == ("done", ("42",))


def test_a_failed_check_withdraws_the_answer_and_shows_its_output():
    state, messages = results(answered(CHECKED, "42").state, FAILED, agents=[CHECKED])
    assert (state.next, state.answer, state.failed_checks) == ("model", None, 1)
    assert texts(messages) == [prompts.check_output("make test", "broken", False)]


def test_a_check_has_a_bounded_number_of_rounds():
    state, _ = results(answered(CHECKED, "42", failed_checks=1).state, FAILED, agents=[CHECKED])
    assert (state.next, state.failure.kind, state.answer) == ("failed", "verify_failed", None)


def test_a_person_is_asked_to_accept_only_after_the_checks():
    agent = Agent("a", verify="make test", human_input="before_finishing")
    state, _ = answered(agent, "42")
    assert (state.next, results(state, OK, agents=[agent])[0].next) == ("tool", "input")


def test_one_command_is_checked_once():
    assert transitions.with_check(CHECKED, begun(CHECKED), "make test") == begun(CHECKED)


# Handoffs


TEAM = Agent("a", handoffs=["b", "c"]), Agent("b"), Agent("c"), Agent("stranger")


def handing_to(agent):
    return OK.but(transfer=Transfer(agent=agent, note="Yours."))


def test_a_handoff_waits_for_the_rest_of_its_reply():
    state = begun(pending=pending(2), usage=Usage(turns=5), auto_replies=4)
    assert results(state, handing_to("b"), agents=TEAM)[0].agent == "a"
    state, messages = results(state, handing_to("b"), OK, agents=TEAM)
    assert (state.agent, state.next, state.transfer, state.auto_replies) == ("b", "model", None, 0)
    assert (state.handoffs, state.usage_at_handoff.turns) == (1, 5)
    assert messages[-1].text == prompts.handed_off("a", "b", "Yours.")


def test_a_handoff_goes_only_to_a_listed_agent():
    state, [result] = results(begun(pending=pending(1)), handing_to("stranger"), agents=TEAM)
    assert (state.agent, result.is_error, result.text) == ("a", True, "a can only hand off to: b, c.")


def test_the_first_handoff_of_a_reply_stands():
    state, messages = results(begun(pending=pending(2)), handing_to("b"), handing_to("c"), agents=TEAM)
    assert (state.agent, messages[1].text) == ("b", "The task is already being handed to b.")


def test_the_checks_and_protected_paths_of_earlier_agents_still_hold():
    first, second = Agent("a", verify="one", protect=["x/**"]), Agent("b", verify="two", protect=["y/**"])
    state = transitions.take_over(first, transitions.take_over(second, begun(first)))
    assert [(check.command, check.agent) for check in state.checks] == [("one", "a"), ("two", "b")]
    assert state.protected == (("x/**",), ("y/**",))


@pytest.mark.parametrize(
    ("first", "second", "runs_with"),
    [
        ({}, {}, "b"),
        ({}, {"secrets": ["TOKEN"]}, "a"),
        ({}, {"sandbox_tools": False}, "a"),
        ({"sandbox_tools": False}, {"secrets": ["TOKEN"]}, "b"),
    ],
)
def test_the_tasks_own_check_follows_the_work_but_gains_no_secrets(first, second, runs_with):
    agent = Agent("a", **first)
    state = transitions.with_check(agent, begun(agent), "make test")
    assert [check.agent for check in transitions.take_over(Agent("b", **second), state).checks] == [runs_with]


# After messages


def test_a_message_goes_to_the_model_and_starts_the_automatic_replies_anew():
    state, messages = transitions.after_messages(begun(next="input", auto_replies=2), [SAID])
    assert (state.next, state.auto_replies, messages) == ("model", 0, (SAID,))


@pytest.mark.parametrize(("answer", "turns_before"), [(("42",), 7), ((None,), 7), (None, 0)])
def test_only_a_message_after_an_answer_gets_the_whole_turn_limit_again(answer, turns_before):
    state, _ = transitions.after_messages(begun(answer=answer, usage=Usage(turns=7)), [SAID])
    assert (state.answer, state.turns_before) == (None, turns_before)


@pytest.mark.parametrize(
    ("held", "then"), [({"pending": pending(1)}, "tool"), ({"answer": ("42",)}, "done"), ({}, "model")]
)
def test_going_on_releases_what_was_held_back(held, then):
    assert transitions.after_messages(begun(next="input", **held), []) == (begun(next=then, **held), ())


def test_going_on_changes_nothing_if_nothing_is_held_back():
    assert transitions.after_messages(begun(), []) == (begun(), ())
