"""The program that runs in every sandbox. It needs only the standard library of Python 3.8 or later.

`outlast.sandboxes.launch` ships these modules as one bundle, so they import each other relatively and
nothing else of Outlast. `outlast.sandboxes.guest_client` is the other end of the conversation.
"""
