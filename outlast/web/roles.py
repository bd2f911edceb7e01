"""What a token may do."""

from typing import Literal, get_args

from outlast.core.errors import OutlastError

Role = Literal["read", "decide", "all"]
ROLES: tuple[Role, ...] = get_args(Role)
"""Each role may do everything that the roles before it may."""

# Any other request that is not a GET needs `all`, so a new route is closed until it is listed here.
_POSTS: dict[str, Role] = {
    "/api/session": "read",
    "/api/task/ticket": "read",
    "/api/task/decide": "decide",
    "/api/task/answer": "decide",
}
_MAY = {"read": "only read", "decide": "only read, decide approvals and answer questions"}


def check_role(name: str, role: Role, method: str, path: str) -> None:
    needed = "read" if method in ("GET", "HEAD") else _POSTS.get(path, "all")
    if ROLES.index(role) < ROLES.index(needed):
        message = f"The token of {name} may {_MAY[role]}; this needs the role `{needed}` in OUTLAST_TOKENS"
        raise OutlastError("forbidden", message)
