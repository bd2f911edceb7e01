"""The steps of an agent whose loop is a program in its sandbox. They are the usual two.

The model step forwards the request that the program is waiting on, and stores the reply. The tool step hands
the reply over, and ends when the program makes its next request or exits. Calls of the agent's own tools, and
approvals, are ordinary tool steps in between, so the program never waits in the middle of a call.

The task's conversation stays the truth, and the program's session may fall behind it: a person sends a
message, a check fails, or a reply is withheld because a call was refused. There is one remedy for all of
these. The program is started again, with what it has not seen as its prompt.
"""
