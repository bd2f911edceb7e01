"""The proxy: a process outside the sandbox that lives as long as the sandbox does, with or without a worker.

It gives each connection a thread, so that the code for one connection reads from top to bottom.
"""
