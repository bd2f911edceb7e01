"""Outlast's agent with a harness, and every default."""

import os

from outlast import Agent
from outlast.harnesses import HARNESSES

coder = Agent("coder", harness=HARNESSES[os.environ["HARNESS"]]())
