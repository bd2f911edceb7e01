"""An agent whose dependencies are installed by `prepare`, and one that has to install them itself."""

import os

from outlast import Agent, Sandbox

hosts = os.environ["INDEX"].split()
coder = Agent("coder", sandbox=Sandbox(network=hosts))
prepared = Agent("prepared", sandbox=Sandbox(network=hosts, prepare=[os.environ["INSTALL"]]))
