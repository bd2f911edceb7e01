"""A harness with nothing between it and the scripted model: `bare_harness.py NAME PROMPT NOTES`.

It is run in a namespace with no network, so the model is served from this process.
"""

import os
import subprocess
import sys

from benchmarks.model import noting
from outlast.harnesses import GATEWAY_URL, HARNESSES, HOME_PATH, Launch
from outlast.testing import ScriptedModel

name, prompt, notes = sys.argv[1:]
harness = HARNESSES[name](arguments=["--config=mcp_servers.outlast.enabled=false"] if name == "codex" else [])
command = harness.command(Launch(prompt, None, "", None, None, web_search=False))
os.makedirs(os.path.expanduser(f"~/{harness.session_directory}"))

with ScriptedModel(noting(notes), record=False) as model:

    def filled(text: str) -> str:
        return text.replace(GATEWAY_URL, model.url.removesuffix("/v1")).replace(HOME_PATH, os.environ["HOME"])

    subprocess.run(
        [str(harness.on_worker()), *map(filled, command.arguments)],
        input=command.input.encode(),
        env=os.environ | {variable: filled(value) for variable, value in command.variables.items()},
        check=True,
    )
