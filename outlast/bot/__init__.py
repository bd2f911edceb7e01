"""`PullRequests`: from an issue to a pull request. Start with `workflows.py`.

The bot is a user of Outlast. It starts and steers tasks through `Client`, as a person's script would.
"""
