"""Git on the way into a workspace: cloning, and copying a checkout without its secrets."""
