"""Writes the latest results into docs/performance.md and its chart: `python -m benchmarks.publish`."""

import re
import sys

from benchmarks import chart, results
from benchmarks.rows import ROWS

PAGE = results.ROOT / "docs" / "performance.md"
CHART = "images/wait.svg"
CHART_TITLE = "From a reply to the next request, with the servers far away (shorter is faster)"
NOT_RUN = "This row was not part of the latest run."
BLOCK = re.compile(r"<!-- bench:(\w+) -->\n.*?<!-- /bench -->", re.DOTALL)


def main() -> None:
    found = results.load()
    if "wait" not in found:
        sys.exit("error: there are no results to publish; run `make bench`")
    versions = {" ".join(each) for result in found.values() for each in result.versions.items()}
    machines = sorted({result.machine for result in found.values()})
    blocks = {name: found[name].markdown() if name in found else NOT_RUN for name in ROWS} | {
        "headline": f"{found['wait'].headline}\n\n![{CHART_TITLE}]({CHART})",
        "versions": f"Versions: {', '.join(sorted(versions, key=str.lower))}.",
        "targets": results.targets_table(
            each for name in ROWS if name in found for each in found[name].targets
        ),
        "machine": f"Measured on {'; and '.join(machines)}.",
    }
    page = BLOCK.sub(lambda at: f"<!-- bench:{at[1]} -->\n{blocks[at[1]]}\n<!-- /bench -->", PAGE.read_text())
    PAGE.write_text(page)
    (PAGE.parent / CHART).write_text(chart.draw(CHART_TITLE, found["wait"].bars))


if __name__ == "__main__":
    main()
