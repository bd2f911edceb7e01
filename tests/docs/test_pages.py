"""The manual's links, settings and test names are real."""

import importlib
import re

import pytest

from benchmarks import publish, results
from benchmarks.rows import ROWS
from outlast.core.settings import EnvSettings
from tests.docs.pages import PAGES
from tests.support.deployment import ROOT


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


OTHER_PAGES = [
    *(ROOT / name for name in ("CHANGELOG.md", "benchmarks/README.md", "tests/README.md")),
    *sorted(ROOT.glob("outlast/*/README.md")),
]


@pytest.mark.parametrize("page", [*PAGES, *OTHER_PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [page.relative_to(ROOT) for page in ROOT.glob("docs/**/*.md")]

    assert [page for page in pages if f"({page})" not in readme] == []


def test_every_setting_is_documented():
    for source in (ROOT / "outlast").rglob("*.py"):
        if "(EnvSettings)" in source.read_text():
            importlib.import_module(".".join(source.relative_to(ROOT).with_suffix("").parts))
    variables = {
        f"OUTLAST_{name.upper()}" for group in EnvSettings.__subclasses__() for name in group.model_fields
    }
    manual = "".join(page.read_text() for page in PAGES)

    assert len(variables) > 20
    assert {variable for variable in variables if variable not in manual} == set()


def test_each_guarantee_names_tests_that_exist():
    named = re.findall(
        r"\[`?([^]`]+)`?\]\(\.\./(tests/[^)]+\.py)\)", (ROOT / "docs/guarantees.md").read_text()
    )

    assert len(named) > 20
    for name, path in named:
        assert not name.startswith("test_") or f"def {name}(" in (ROOT / path).read_text(), name


def test_every_benchmark_is_published():
    found = {name: results.Result(table=[["Row"], [f"The result of {name}"]], machine="") for name in ROWS}
    found["wait"].headline = "The headline"

    blocks = publish.blocks_of(found)
    readme, performance, tables = (publish.filled(page.read_text(), blocks) for page in publish.PAGES)

    assert "The headline" in readme and "The headline" in performance
    assert [name for name in ROWS if f"| The result of {name} |" not in tables] == []
