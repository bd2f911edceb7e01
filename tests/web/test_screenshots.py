"""Every page at three widths, in light and dark. `OUTLAST_TEST_SCREENSHOTS=DIR` keeps the pictures."""

import os
from itertools import product
from pathlib import Path

import pytest
from playwright.async_api import expect

from outlast import Agent, Limits, Model, Prices, ask_user, request_network, tool
from outlast.storage.checkpoints.links import add_link
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call, say
from tests.web.support import drop, write_tree

SHOP = {
    "README.md": "# Shop\n",
    "shop/prices.py": '''"""What a basket costs."""


def total(items, discount):
    subtotal = sum(item.price for item in items)
    return subtotal - discount
''',
}
PATCH = """*** Begin Patch
*** Update File: shop/shop/prices.py
@@ def total(items, discount):
     subtotal = sum(item.price for item in items)
-    return subtotal - discount
+    return max(0, subtotal - discount)
*** Add File: shop/test_prices.py
+from shop.prices import total
+
+assert total([], discount=5) == 0
*** End Patch"""
ANSWER = """## Totals now stop at zero

A discount larger than the basket made `total()` **negative**.

| Basket | Discount | Before | After |
|---|--:|--:|--:|
| Empty | 5.00 | -5.00 | 0.00 |

1. Clamped the result in `shop/prices.py`.
2. Added a test, as [the guide](https://example.com/guide) asks.
"""


@tool(needs_approval=True)
def deploy(service: str, environment: str) -> str:
    """Ship a service."""
    return "Deployed."


FIX = [
    say("A discount larger than the basket makes `total()` negative. I will clamp it, and add a test.")
    + call("apply_patch", patch=PATCH),
    call("shell", command="cd shop && python3 -B test_prices.py && echo '1 passed'"),
]
SHIP = "Fix the negative totals at checkout, and ship it"
SCRIPTS = {
    SHIP: [
        *FIX,
        call("handoff", agent="releaser", note="Totals now stop at zero."),
        call("deploy", service="checkout", environment="production"),
    ],
    "Prepare the release": [
        call("delegate", agent="coder", task="Name the release")
        + call("delegate", agent="coder", task="Update the dependencies")
        + call("delegate", agent="coder", task="Run the slow tests")
    ],
    "Name the release": [
        call("ask_user", question="Is this a **major** release?", choices=["Yes, 5.0", "No, 4.3"])
    ],
    "Update the dependencies": [
        call("request_network", hosts=["example.com", "*.example.com"], reason="To fetch them.")
    ],
    "Add the column": [
        call(
            "shell", command="mkdir db; echo 'ALTER TABLE orders ADD note text;' > db/7.sql; echo 7 > VERSION"
        )
    ],
    "Run the slow tests": [call("shell", command="seq -f 'test %g passed' 40; sleep 600")],
}


def model(request):
    turns = SCRIPTS.get(request.prompt, [*FIX, say(ANSWER)])
    return turns[min(request.turn, len(turns) - 1)]


@pytest.mark.acceptance
async def test_every_page_fits_its_screen_and_names_its_controls(deployment, desk, page, tmp_path):
    folder = Path(os.environ.get("OUTLAST_TEST_SCREENSHOTS", tmp_path))
    deployment.script(model)
    priced = Model("scripted", prices=Prices(input=2, output=10))
    coder = Agent(
        "coder",
        description="Changes code, and tests it",
        model=priced,
        handoffs=["releaser"],
        tools=[ask_user, request_network],
    )
    await deployment.serve(
        coder,
        Agent("releaser", model=priced, tools=[deploy]),
        Agent("lead", subagents=["coder"]),
        Agent("migrator", review=["db/**"]),
    )
    client, files = deployment.client, [write_tree(tmp_path / "shop", SHOP)]
    waits = await client.start(SHIP, id="fix-totals", files=files, labels={"team": "checkout"})
    team = await client.start("Prepare the release", agent="lead")
    done = await client.run("Fix the negative totals at checkout\nand add a test", files=files)
    failed = await client.run(
        "A long one " + "x" * 300, id="long/" + "x" * 150, files=files, limits=Limits(turns=1)
    )
    fork = await client.fork(done.id, 2, say="Two lines\nof advice.")
    children = (await deployment.until(team, lambda status: status.approvals and status.question)).children
    await client.say(children[2].id, "Skip the\nflaky ones.", by="ops")

    reviewed = await client.start("Add the column", agent="migrator")
    best = await client.run("Fix the totals, in three ways", files=files, attempts=3, verify="true")
    add_link(TaskStore(client.store, best.id), "Pull request #7", "https://example.com/acme/shop/pull/7")

    pages = {
        "change": (desk.task_page(reviewed), [".approval .patch", ".acted li"]),
        "attempts": (desk.task_page(best.id), [".result", ".reason", ".outside"]),
        "spending": (desk.page("spending"), ["table"]),
        "task": (desk.task_page(waits), [".patch", ".approval", ".file-list", ".cost"]),
        "result": (desk.task_page(fork), [".result table", ".family", ".said.person"]),
        "failure": (desk.task_page(failed.id), [".failure", ".limits"]),
        "team": (desk.task_page(team), [".question", ".hosts", ".family"]),
        "live": (desk.task_page(children[2].id), [".live", ".unread"]),
        "review": (desk.page("review", id=done.id), [".patch"]),
        "files": (desk.page("files", id=done.id, path="shop/shop/prices.py"), [".source"]),
        "board": (desk.page(""), [".badge.waiting", ".badge.failed"]),
        "inbox": (desk.page("inbox"), [".approval", ".question", ".hosts"]),
        "new": (desk.page("new"), [".attached details li"]),
    }
    for name, (url, parts) in pages.items():
        await page.goto(url)
        if name == "new":
            await page.set_viewport_size({"width": 1280, "height": 800})
            await page.get_by_label("Prompt").wait_for()
            await drop(page, write_tree(files[0], {".gitignore": "build/", "build/a.o": "1", ".env": "A=1"}))
            await page.get_by_text("2 paths left out").click()
        for part in [*parts, "#waiting"]:
            await expect(page.locator(part).first).to_be_visible()
        for width, scheme in product([1280, 390, 320], ["light", "dark"]):
            await page.set_viewport_size({"width": width, "height": 800})
            await page.emulate_media(color_scheme=scheme)
            assert await page.evaluate(LAYOUT_FAULTS) == [], (name, width)
            if folder != tmp_path:
                await page.evaluate("scrollTo(0, 0)")
                await page.screenshot(path=folder / f"{name}-{width}-{scheme}.png", full_page=True)
        for role in ("button", "link", "textbox", "searchbox", "spinbutton", "combobox"):
            assert await page.get_by_role(role, name="", exact=True).count() == 0
    await client.cancel(team)
    await client.wait(team)


LAYOUT_FAULTS = """() => {
  scrollTo(0, 0);
  const faults = document.documentElement.scrollWidth > innerWidth ? ["it scrolls sideways"] : [];
  const boxes = (selector) => [...document.querySelectorAll(selector)]
    .filter((element) => element.checkVisibility())
    .map((element) => [element.textContent || element.ariaLabel, element.getBoundingClientRect()]);
  const controls = boxes("button, .button, select, textarea, input:not(.unshown), .top a, .tabs a");
  controls.forEach(([name, a], place) => {
    for (const [other, b] of controls.slice(place + 1)) {
      const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
      const down = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
      if (across > 1 && down > 1) faults.push(`${name} overlaps ${other}`);
    }
  });
  for (const [name, box] of boxes("h1, h2:not(.unshown), h3")) {
    if (box.width < 40 || box.height > 100) faults.push(`the heading ${name} is squeezed`);
  }
  return faults;
}"""
