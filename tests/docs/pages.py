import re

from tests.support.deployment import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]


def blocks(page, language, heading=None):
    """The page's fenced blocks in a language, from a heading on."""
    text = (ROOT / page).read_text()
    text = text.partition(f"# {heading}\n")[2] if heading else text
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
