"""What each kind of step does: it goes on from one checkpoint, and commits the next.

Any step may run twice, even at the same time on two workers. The first checkpoint written wins.
"""
