import asyncio
import json
from contextlib import asynccontextmanager
from urllib.parse import urlencode, urlsplit

import httpx

from outlast import Agent, Client, tool
from outlast.testing import say
from outlast.web import serve
from tests.support.servers import free_port

OPS, LEAD = "ops-0123456789abcdefghijklmn", "lead-0123456789abcdefghijklm"
READER, JUDGE = "reader-0123456789abcdefghijk", "judge+0123456789/abcdefghij="
OWNER = "owner-0123456789abcdefghijkl"
NAMED_TOKENS = f"owner:{OWNER}, ops:{OPS}, lead:{LEAD}, reader:{READER}:read, judge:{JUDGE}:decide"
MARKUP = "<img src=x onerror=alert(1)><b id=injected>bold"


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


async def drop(page, *paths):
    """As the window system does, so that the page gets real folders to walk."""
    session = await page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        await session.send("Input.dispatchDragEvent", {"type": kind, "x": 600, "y": 400, "data": data})


async def saved(page, label):
    """The file that a button downloads."""
    async with page.expect_download() as download:
        await button(page, label).click()
    return await (await download.value).path()


def by_prompt(scripts):
    """A model that has a list of turns for each prompt, and then says "Done."."""

    def model(request):
        turns = scripts.get(request.prompt, [])
        return turns[request.turn] if request.turn < len(turns) else say("Done.")

    return model


@asynccontextmanager
async def held(page, pattern):
    """The page's requests of that kind wait until the block ends, as on a slow network."""
    released = asyncio.Event()

    async def hold(route):
        await released.wait()
        await route.fallback()

    await page.route(pattern, hold)
    try:
        yield
    finally:
        released.set()


def write_tree(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return root


def shipper():
    """An agent with a gated tool, and the list of what that tool ran with."""
    shipped = []

    @tool(needs_approval=True)
    def deploy(target: str, build: int = 0) -> str:
        """Ship the build."""
        shipped.append((target, build))
        return "shipped"

    return Agent("shipper", tools=[deploy]), shipped


class Desk:
    """A real server on a free port, and an HTTP client that holds the token `ops`."""

    async def __aenter__(self):
        await self.start(free_port())
        # The server and httpx both drop a connection after 5 idle seconds, so a request may meet its closing.
        no_reuse = httpx.Limits(max_keepalive_connections=0)
        options = {"base_url": self.url, "timeout": 60, "trust_env": False, "limits": no_reuse}
        self.http = httpx.AsyncClient(headers=bearer(OPS), **options)
        self.stranger = httpx.AsyncClient(**options)
        return self

    async def __aexit__(self, *_):
        await self.http.aclose()
        await self.stranger.aclose()
        await self.stop()

    async def start(self, port):
        link = asyncio.get_running_loop().create_future()
        self.serving = asyncio.create_task(serve(Client(), port=port, announce=link.set_result))
        await asyncio.wait([link, self.serving], return_when=asyncio.FIRST_COMPLETED)
        announced = link.result() if link.done() else self.serving.result()
        self.url, _, fragment = announced.rpartition("/")
        self.token = fragment.removeprefix("#token=") or OWNER
        self.link = f"{self.url}/#token={self.token}"
        self.port = urlsplit(self.url).port

    async def stop(self):
        self.serving.cancel()
        await asyncio.wait([self.serving])
        assert self.serving.cancelled()

    def page(self, name, **query):
        return f"{self.url}/#/{name}?{urlencode(query)}"

    def task_page(self, task, **query):
        return self.page("task", id=task, **query)

    async def get(self, route, task=None, /, **query):
        response = await self.http.get(f"/api/{route}", params=query | ({"id": task} if task else {}))
        assert response.status_code == 200, response.text
        return response.json()

    async def post(self, verb, task, /, token=OPS, **body):
        return await self.http.post(
            f"/api/task/{verb}", params={"id": task}, json=body, headers=bearer(token)
        )

    async def events(self, task, headers=None):
        """Each as a dict of its fields."""
        async with self.http.stream(
            "GET", "/api/task/events", params={"id": task}, headers=headers
        ) as stream:
            event = {}
            async for line in stream.aiter_lines():
                name, _, value = line.partition(": ")
                if name:
                    event[name] = json.loads(value) if name == "data" else value
                elif event:
                    yield event
                    event = {}


def refusal(response):
    assert response.json()["message"]
    return response.status_code, response.json()["kind"]
