"""Writes the latest results into the pages that show them, and draws the chart: `make bench-docs`."""

import re
import sys

from benchmarks import chart, results
from benchmarks.rows import ROWS

PAGES = [results.ROOT / name for name in ("README.md", "docs/performance.md", "benchmarks/README.md")]
CHART = "images/wait.svg"
CHART_TITLE = "From a reply to the next request, with the servers far away (shorter is faster)"
NOT_RUN = "This row was not part of the latest run."
BLOCK = re.compile(r"<!-- bench:(\w+) -->\n.*?<!-- /bench -->", re.DOTALL)


def blocks_of(found: dict[str, results.Result]) -> dict[str, str]:
    """The Markdown for each name that a page may ask for with `<!-- bench:NAME -->`."""
    versions = {" ".join(each) for result in found.values() for each in result.versions.items()}
    machines = sorted({result.machine for result in found.values()})
    return {name: found[name].markdown() if name in found else NOT_RUN for name in ROWS} | {
        "headline": found["wait"].headline,
        "chart": f"![{CHART_TITLE}]({CHART})",
        "versions": f"Versions: {', '.join(sorted(versions, key=str.lower))}.",
        "targets": results.targets_table(
            each for name in ROWS if name in found for each in found[name].targets
        ),
        "machine": f"Measured on {'; and '.join(machines)}.",
    }


def filled(page: str, blocks: dict[str, str]) -> str:
    return BLOCK.sub(lambda at: f"<!-- bench:{at[1]} -->\n{blocks[at[1]]}\n<!-- /bench -->", page)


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
