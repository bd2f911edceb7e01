"""The chart in docs/performance.md."""

from collections.abc import Mapping
from html import escape

WIDTH, LEFT, TOP, ROW, LONGEST = 720, 190, 48, 46, 450
NOTES = {
    "Outlast": "isolated sandbox; conversation and files kept at every step",
    "Temporal's plugin": "no isolation in this run; conversation kept",
    "DBOS": "no sandbox; conversation kept",
    "LangGraph": "no sandbox; conversation kept",
    "LangGraph, not waiting": "no sandbox; goes on before the step is saved",
}


def draw(title: str, milliseconds: Mapping[str, float]) -> str:
    height, scale = TOP + ROW * len(milliseconds), LONGEST / max(milliseconds.values())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img" '
        'font-family="system-ui, sans-serif" font-size="14" fill="#1f2328">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#fff"/>',
        f'<text x="16" y="28" font-weight="600">{escape(title)}</text>',
    ]
    for row, (name, value) in enumerate(sorted(milliseconds.items(), key=lambda bar: bar[1])):
        y, length = TOP + ROW * row, round(value * scale)
        colour = "#0969da" if name == "Outlast" else "#afb8c1"
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="20" rx="2" fill="{colour}"/>',
            f'<text x="{LEFT + length + 8}" y="{y + 15}">{value:,.0f} ms</text>',
            f'<text x="{LEFT}" y="{y + 34}" font-size="11" fill="#59636e">{NOTES[name]}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
