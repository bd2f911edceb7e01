"""An app that has none of the chaos run's agents."""

from outlast import Agent

stranger = Agent("stranger")
