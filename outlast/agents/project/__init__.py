"""What a model is told about the projects in its workspace: their repositories, instructions and skills."""

from outlast.agents.project.briefing import Briefing
from outlast.agents.project.mentions import mentioned_paths

__all__ = ["Briefing", "mentioned_paths"]
