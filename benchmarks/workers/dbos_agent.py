"""An agent loop as a DBOS workflow, on PostgreSQL."""

import os

import plain
from dbos import DBOS, SetWorkflowID

DBOS(config={"name": "bench", "system_database_url": os.environ["DATABASE_URL"]})

call_model = DBOS.step()(plain.call_model)
run_tool = DBOS.step()(plain.run_tool)


@DBOS.workflow()
def agent(task: str, prompt: str) -> plain.Item:
    items = [{"role": "user", "content": prompt}]
    while (reply := call_model(items))["type"] == "function_call":
        items += [reply, run_tool(task, reply)]
    return reply


def run(task: str, prompt: str) -> plain.Item:
    with SetWorkflowID(task):
        return agent(task, prompt)


DBOS.launch()
plain.serve(run)
