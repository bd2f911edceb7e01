import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.web.support import NAMED_TOKENS, Desk


@pytest.fixture
async def desk(deployment):
    """`outlast serve` on the deployment, with the named tokens `ops`, `lead`, `reader` and `judge`."""
    deployment.configure(tokens=NAMED_TOKENS, temporal_ui=deployment.temporal.ui_url)
    async with Desk() as desk:
        yield desk


@pytest.fixture
async def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=120_000)
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=chromium, args=quiet)
        yield browser
        await browser.close()


@pytest.fixture
async def page(browser, desk):
    """Signed in by the printed link. A script error, a policy breach or an outside request fails the test."""
    context = await browser.new_context(viewport={"width": 1280, "height": 900})
    context.set_default_timeout(120_000)
    faults = []
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    context.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
    page = await context.new_page()
    await page.goto(desk.link)
    await page.get_by_role("heading", name="Tasks", exact=True).wait_for()
    yield page
    assert faults == []
