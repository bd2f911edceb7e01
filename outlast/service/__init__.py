"""Puts the workflows, the activities and the engine together as a running worker."""
