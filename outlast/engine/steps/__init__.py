"""The kinds of step. Each is a function from a `StepContext` to a `StepOutcome`, and the session commits.

Any step may run twice, even at the same time on two workers, and the first checkpoint that is written wins.
So a step changes nothing outside its sandbox except through `ctx.effects`, `ctx.calls` and `ctx.sandbox`.
"""
