"""What the `local` and `docker` providers run on the worker's own machine, outside the sandbox."""
