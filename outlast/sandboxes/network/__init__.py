"""What a sandbox may reach: the policy, and the proxy that enforces it for `local` and `docker`.

The proxy is a process that starts often, so the modules that it imports avoid pydantic.
"""
