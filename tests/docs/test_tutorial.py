"""The tutorial's commands, as printed and with nothing configured. Only the model and the index are ours."""

import asyncio
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from outlast.testing import ScriptedModel, call
from tests.cli.support import AtTerminal
from tests.docs.pages import blocks
from tests.support import package_indexes as indexes
from tests.support.checkouts import ENVIRONMENT, sh
from tests.support.web_server import WebServer

DISCOUNT = "sum(prices) * (100 - percent_off) / 100"


def developer(index, url):
    install = f"python3 -m venv .venv && .venv/bin/pip install -q -i {url} pytest"
    empty_cart = "printf '\\n\\ndef test_empty():\\n    assert total([]) == 0\\n' >> test_cart.py"
    return [
        call("request_network", hosts=[index.host], reason="To install pytest."),
        call("shell", command=install, workdir="shop")
        + call("edit_file", path="shop/cart.py", old="- percent_off", new="* (100 - percent_off) / 100")
        + call("shell", command="git commit -qam 'Take the discount as a percentage'", workdir="shop"),
        "Fixed.",
        call("shell", command=f"{empty_cart} && .venv/bin/pytest -q", workdir="shop"),
        lambda request: request.last_result,
        call("edit_file", path="shop/cart.py", old=DISCOUNT, new="round(sum(prices) - percent_off, 2)"),
        lambda request: (
            call("edit_file", path="shop/cart.py", old=DISCOUNT, new=f"round({DISCOUNT}, 2)")
            if b"Only round it" in request.raw
            else call("shell", command="echo 'The discount is an amount.' > CART.md", workdir="shop")
        ),
        "Rounded.",
    ]


@pytest.mark.acceptance
@pytest.mark.timeout(400)
async def test_from_a_checkout_to_apply(tmp_path, home):
    wheels = await asyncio.to_thread(indexes.downloaded, *indexes.FOR_FLASKS_TESTS)
    script, shop = "".join(blocks("docs/tutorial.md", "sh")), tmp_path / "shop"
    with ExitStack() as stack:
        index = stack.enter_context(WebServer(tmp_path / "index"))
        url = indexes.publish_wheels(index, wheels.iterdir())
        model = stack.enter_context(ScriptedModel(developer(index, url)))
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {**os.environ, **ENVIRONMENT, **model.env, "PATH": path, "GIT_PAGER": "cat"}
        terminal = stack.enter_context(
            AtTerminal("-ec", script, program=["/bin/bash"], cwd=tmp_path, env=env)
        )

        await terminal.shows("Left out: shop/.env")
        await terminal.shows("Approve? [y/n]")
        terminal.type("y")
        _, summary, wrong_turn = blocks("docs/tutorial.md", "console")
        await terminal.shows(summary)
        for text in (
            "1 passed",
            "is now at",
            "modified shop/cart.py",
            "2 passed",
            "shop/CART.md",
            wrong_turn,
        ):
            await terminal.shows(text)
        assert await terminal.exit_code() == 0

    assert "fix-1\nmodified shop/test_cart.py\n" in terminal.text
    assert (shop / "cart.py").read_text().endswith(f"return round({DISCOUNT}, 2)\n")
    assert sh(shop, "git status --short") == " M cart.py\n M test_cart.py"
    assert sh(shop, "git log --format=%s main..fix-discount") == "Take the discount as a percentage"
