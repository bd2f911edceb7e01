"""The scripted model. All three coders edit one file, and the third changes the same lines as the first."""

import re

from outlast.testing import ModelRequest, Turn, call, say

FILE = "repo/django/utils/text.py"
SEPARATOR = 'Give slugify a keyword argument separator="-", which goes between the words.'
SPACE = 'Give get_valid_filename a keyword argument space="_", which replaces each space.'
MAX_LENGTH = (
    "Give slugify a keyword argument max_length=None. A slug that is cut does not end in a separator."
)
PROMPT = f"Make three changes to {FILE}.\n1. {SEPARATOR}\n2. {SPACE}\n3. {MAX_LENGTH}"

SLUGIFY = "def slugify(value, allow_unicode=False"
RETURN = 'return re.sub(r"[-\\s]+", "-", value).strip("-_")'


def edit(old: str, new: str) -> Turn:
    return call("edit_file", path=FILE, old=old, new=new)


def try_out(expression: str) -> Turn:
    code = f"from django.utils.text import *; print({expression})"
    return call("shell", command=f"PYTHONPATH=repo:repo/vendor python3 -c '{code}'")


CODERS = {
    SEPARATOR: [
        edit(SLUGIFY, f'{SLUGIFY}, separator="-"') + edit(RETURN, f'{RETURN}.replace("-", separator)'),
        try_out('slugify("a b", separator=".")'),
        say("slugify now takes a separator."),
    ],
    SPACE: [
        edit("def get_valid_filename(name)", 'def get_valid_filename(name, space="_")')
        + edit('.strip().replace(" ", "_")', '.strip().replace(" ", space)'),
        try_out('get_valid_filename("a b", space="-")'),
        call("open_ticket", title="Let Storage.get_valid_name choose the replacement for spaces"),
        say("get_valid_filename now takes a replacement for spaces."),
    ],
    MAX_LENGTH: [
        edit(SLUGIFY, f"{SLUGIFY}, max_length=None") + edit(RETURN, f'{RETURN}[:max_length].rstrip("-_")'),
        try_out('slugify("a b c", max_length=4)'),
        say("slugify now takes a maximum length."),
    ],
}


def read_conflicts(request: ModelRequest) -> Turn:
    if "Merge conflicts" not in request.last_text:
        raise ValueError(f"No reply is scripted for: {request.last_text}")
    return say("Two coders changed slugify.") + call(
        "shell", command=f"sed -n '/^<<<<<<</,/^>>>>>>>/p' {FILE}"
    )


def resolve(request: ModelRequest) -> Turn:
    signature, body = re.findall(r"<<<<<<<.*?>>>>>>> \S+", request.last_text, re.DOTALL)
    return edit(signature, f'{SLUGIFY}, separator="-", max_length=None):') + edit(
        body,
        f"    {RETURN.replace('return', 'slug =')}\n"
        '    return slug[:max_length].rstrip("-_").replace("-", separator)',
    )


def reply(request: ModelRequest) -> Turn:
    if request.prompt in CODERS:
        return CODERS[request.prompt][request.turn]
    if request.turn == 0:
        delegations = (call("delegate", agent="coder", task=task) for task in CODERS)
        return sum(delegations, say("Each change goes to a coder."))
    if request.turn < 3:
        return (read_conflicts, resolve)[request.turn - 1](request)
    return say("All three changes are in, and the two to slugify work together.")


SCRIPT = reply
