"""One module for each benchmark. Each has `async def run(rig) -> Result`."""

ROWS = (
    "wait",
    "pairs",
    "crash",
    "start",
    "attach",
    "distance",
    "edits",
    "transfer",
    "large_file",
    "sharing",
    "subagents",
    "proxy",
    "crowd",
    "waiting",
    "long_task",
    "long_request",
    "features",
    "commands",
    "demo",
)
