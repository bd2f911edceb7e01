"""What DBOS and LangGraph make durable: a bare model call, and a shell with no sandbox and no snapshot."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import openai

Item = dict[str, Any]

STATE = Path(os.environ["STATE"])
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
SHELL = {"type": "function", "name": "shell", "parameters": SCHEMA}

_client = openai.OpenAI(max_retries=0)


def call_model(items: list[Item]) -> Item:
    # Untyped, since the SDK's typed method would cost these peers far more than their own work.
    body = {"model": "scripted", "tools": [SHELL], "input": items}
    return _client.post("/responses", body=body, cast_to=object)["output"][-1]


def run_tool(task: str, call: Item) -> Item:
    workspace = STATE / "workspaces" / task
    workspace.mkdir(exist_ok=True)
    command = ["bash", "-c", json.loads(call["arguments"])["command"]]
    output = subprocess.run(command, cwd=workspace, capture_output=True, text=True).stdout
    return {"type": "function_call_output", "call_id": call["call_id"], "output": output}


def serve(run: Callable[[str, str], Item]) -> None:
    """Answer each `<id>.job` that has no `<id>.answer`, so a new worker takes up what a killed one left."""
    print("Serving", flush=True)
    while True:
        for job in STATE.glob("*.job"):
            if not job.with_suffix(".answer").exists():
                draft = job.with_suffix(".draft")
                draft.write_text(run(job.stem, job.read_text())["content"][0]["text"])
                draft.rename(job.with_suffix(".answer"))
        time.sleep(0.01)
