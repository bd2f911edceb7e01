"""The proxy: a process outside the sandbox that lives as long as the sandbox does, with or without a worker.

It gives each connection a thread, so that the code for one connection reads from top to bottom.

`stand_ins` leads every program's connections here, and `server` takes them. `connection` checks each against
the policy, `hold` keeps it back until `permits` allows it, and `exchange` relays its HTTP.
"""
