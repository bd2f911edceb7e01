"""Gives each step a sandbox that holds the right checkpoint, and removes the ones that no task needs."""
