"""Connecting to Temporal, the embedded server, and the identity of a worker."""
