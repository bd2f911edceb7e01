"""The dependencies and query parameters that the routes share."""

from typing import Annotated

from fastapi import Depends, Query, Request

from outlast.client import Actor, Client
from outlast.core.errors import OutlastError
from outlast.web.tokens import AccessTokens

MAX_AGE_S = 1
"""How old a listing may be on the routes that the desk polls."""


async def _client(request: Request) -> Client:
    client: Client = request.app.state.client
    return client


async def _tokens(request: Request) -> AccessTokens:
    tokens: AccessTokens = request.app.state.tokens
    return tokens


async def _caller(request: Request) -> Actor:
    return Actor(name=request.state.by, verified=True)


async def _labels(
    label: Annotated[
        list[str] | None, Query(description="`KEY=VALUE`. A task must have all that are given.")
    ] = None,
) -> dict[str, str]:
    pairs = [given.partition("=") for given in label or ()]
    if not all(key and equals for key, equals, _ in pairs):
        raise OutlastError("bad_input", "label: give KEY=VALUE")
    return {key: value for key, _, value in pairs}


Labels = Annotated[dict[str, str], Depends(_labels)]
Outlast = Annotated[Client, Depends(_client)]
KnownTokens = Annotated[AccessTokens, Depends(_tokens)]
Caller = Annotated[Actor, Depends(_caller)]
"""The owner of the request's token."""

# The id goes in the query. It may be `a/b` or `..`, which browsers and proxies rewrite in a path.
TaskId = Annotated[str, Query(alias="id", description="The task's id.")]
AtStep = Annotated[int | None, Query(ge=0, description="By default, the last step.")]
