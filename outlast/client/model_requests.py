"""The request that a model answered, put together again from the checkpoints. Blocking."""

import json
from typing import Any

from outlast.client import stored
from outlast.core.conversation import UserMessage
from outlast.core.errors import OutlastError
from outlast.storage.checkpoints import loaded
from outlast.storage.checkpoints.task_store import TaskStore


def model_request(task_store: TaskStore, step: int | None) -> dict[str, Any]:
    from outlast.models.envelope import Envelope

    reply = stored.checkpoint_at(task_store, step)
    last_reply = reply.state.reply_step
    if step is None:
        reply = task_store.at(last_reply)
    if reply.relayed and reply.relayed.reply and reply.kind != "attempts":
        relayed = loaded.load(task_store, reply.step).relayed
        request = relayed.aside or relayed.request
        assert request, "A reply follows its request"
        return request.body
    if reply.kind == "compaction" and reply.envelope:
        envelope = Envelope.model_validate_json(reply.envelope)
        return dict(json.loads(envelope.body([UserMessage(text=envelope.prompt or "")])))
    if reply.kind == "attempts":
        raise OutlastError("no_request", f"Step {reply.step} {reply.summary}; that task has the requests")
    if reply.kind != "model":
        nearest = f"; the last reply before it is step {last_reply}" if 0 < last_reply < reply.step else ""
        raise OutlastError("no_request", f"Step {reply.step} is not a reply of the model{nearest}")
    if reply.state.envelope is None:
        raise OutlastError("no_request", f"Step {reply.step} is from a release that did not record requests")
    envelope = Envelope.model_validate_json(task_store.at(reply.state.envelope.step).envelope or "")
    return dict(json.loads(envelope.body(loaded.load(task_store, reply.step - 1).context)))
