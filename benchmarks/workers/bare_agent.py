"""An agent loop with no durability: what the model call and the command cost by themselves."""

import plain


def run(task: str, prompt: str) -> plain.Item:
    items = [{"role": "user", "content": prompt}]
    while (reply := plain.call_model(items))["type"] == "function_call":
        items += [reply, plain.run_tool(task, reply)]
    return reply


plain.serve(run)
