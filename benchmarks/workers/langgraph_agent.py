"""An agent loop as a LangGraph graph, with its PostgreSQL checkpointer."""

import operator
import os
from typing import Annotated, TypedDict

import plain
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph import END, START, StateGraph


class State(TypedDict):
    task: str
    items: Annotated[list[plain.Item], operator.add]


builder = StateGraph(State)
builder.add_node("model", lambda state: {"items": [plain.call_model(state["items"])]})
builder.add_node("tool", lambda state: {"items": [plain.run_tool(state["task"], state["items"][-1])]})
builder.add_edge(START, "model")
builder.add_conditional_edges("model", lambda state: "tool" if "call_id" in state["items"][-1] else END)
builder.add_edge("tool", "model")


def run(task: str, prompt: str) -> plain.Item:
    config = {"configurable": {"thread_id": task}, "recursion_limit": 100_000}
    begun = graph.get_state(config).values
    start = None if begun else {"task": task, "items": [{"role": "user", "content": prompt}]}
    return graph.invoke(start, config, durability=os.environ["DURABILITY"])["items"][-1]


with PostgresSaver.from_conn_string(os.environ["DATABASE_URL"]) as saver:
    saver.setup()
    graph = builder.compile(checkpointer=saver)
    plain.serve(run)
