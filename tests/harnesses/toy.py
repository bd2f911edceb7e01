#!/usr/bin/env python3
"""The smallest harness: `toy.py URL VERSION`, with its prompt on stdin. Its tool is `sh`."""

import json
import os
import subprocess
import sys
import urllib.request

url, version = sys.argv[1:]
session = os.path.expanduser("~/.toy/session.jsonl")


def add(item):
    with open(session, "a") as file:
        file.write(json.dumps(item) + "\n")


add({"role": "user", "content": sys.stdin.read()})
while True:
    with open(session) as file:
        body = {"model": "toy", "instructions": f"Toy {version}", "input": [*map(json.loads, file)]}
    headers = {"User-Agent": f"toy/{version}", "Session": "only"}
    request = urllib.request.Request(f"{url}/v1/responses", json.dumps(body).encode(), headers)
    output = json.load(urllib.request.urlopen(request))["output"]
    for item in output:
        add(item)
    calls = [item for item in output if item["type"] == "function_call"]
    for call in calls:
        printed = subprocess.getoutput(json.loads(call["arguments"])["command"])
        add({"type": "function_call_output", "call_id": call["call_id"], "output": printed})
    if not calls:
        break
