"""Writes the latest results into the pages that show them, and draws the chart: `make bench-docs`."""

import re
import sys

from benchmarks import chart, results
from benchmarks.rows import ROWS

PAGES = [results.ROOT / name for name in ("README.md", "docs/performance.md", "benchmarks/README.md")]
CHART = "images/wait.svg"
CHART_TITLE = "From a reply to the next request, with the servers far away (shorter is faster)"
BLOCK = re.compile(r"<!-- bench:(\w+) -->\n.*?<!-- /bench -->", re.DOTALL)


def blocks_of(found: dict[str, results.Result]) -> dict[str, str]:
    """The Markdown for each name that a page may ask for with `<!-- bench:NAME -->`."""
    versions = {" ".join(each) for result in found.values() for each in result.versions.items()}
    machines = sorted({result.machine for result in found.values()})
    return {name: result.markdown() for name, result in found.items()} | {
        "headline": found["wait"].headline,
        "chart": f"![{CHART_TITLE}]({CHART})",
        "versions": f"Versions: {', '.join(sorted(versions, key=str.lower))}.",
        "targets": results.targets_table(
            each for name in ROWS if name in found for each in found[name].targets
        ),
        "machine": f"Measured on {'; and '.join(machines)}.",
    }


def filled(page: str, blocks: dict[str, str]) -> str:
    """A row that has no result keeps the table that it has, so that some rows can be measured alone."""

    def block(found: re.Match[str]) -> str:
        name = found[1]
        return f"<!-- bench:{name} -->\n{blocks[name]}\n<!-- /bench -->" if name in blocks else found[0]

    return BLOCK.sub(block, page)


def main() -> None:
    found = results.load()
    if "wait" not in found:
        sys.exit("error: there are no results to publish; run `make bench`")
    blocks = blocks_of(found)
    for page in PAGES:
        page.write_text(filled(page.read_text(), blocks))
    (results.ROOT / "docs" / CHART).write_text(chart.draw(CHART_TITLE, found["wait"].bars))


if __name__ == "__main__":
    main()
