"""What routes ask FastAPI for."""

from typing import Annotated

from fastapi import Depends, Query, Request

from outlast.client import Client
from outlast.web.tokens import AccessTokens


async def _client(request: Request) -> Client:
    client: Client = request.app.state.client
    return client


async def _tokens(request: Request) -> AccessTokens:
    tokens: AccessTokens = request.app.state.tokens
    return tokens


async def _caller(request: Request) -> str:
    return str(request.state.by)


Outlast = Annotated[Client, Depends(_client)]
KnownTokens = Annotated[AccessTokens, Depends(_tokens)]
Caller = Annotated[str, Depends(_caller)]
"""The name of the request's token."""

# In the query, since an id may be `a/b` or `..`, which browsers and proxies rewrite in a path.
TaskId = Annotated[str, Query(alias="id", description="The task's id.")]
AtStep = Annotated[int | None, Query(ge=0, description="By default, the last step.")]
