"""HTML that needs no other file. It is built as a tree, so that text stays text."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from hpcdl.text import printable

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2430; background: #fff;
       max-width: 1060px; margin: 2.5rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin: 0 0 1rem }
h2 { font-size: 1.25rem; margin: 2.5rem 0 0; padding-top: 1rem; border-top: 2px solid #1d2430 }
p, footer { color: #5b6472; font-size: .87rem; margin: .4rem 0 }
footer { margin-top: 3rem }
.panels { display: grid; grid-template-columns: 1fr 1fr; gap: 1.75rem 2rem; margin-top: 1.25rem }
figure { margin: 0; min-width: 0; break-inside: avoid }
figcaption { font-weight: 600; margin-bottom: .3rem }
.wide { grid-column: 1 / -1 }
.tall { grid-row: span 2 }
.scroll { overflow-x: auto }
img { width: 100% }
table { border-collapse: collapse; width: 100%; font-size: .9rem }
th, td { padding: .3rem .6rem; text-align: right; white-space: nowrap;
         font-variant-numeric: tabular-nums }
th { color: #5b6472; font-weight: 600; border-bottom: 1px solid #8a919c }
td { border-bottom: 1px solid #eceef1; print-color-adjust: exact }
tr > :first-child, .texts td, .texts th { text-align: left }
.texts td { white-space: normal; width: 50% }
del, ins { background: #fbc9a4; text-decoration: none; border-radius: 2px }
summary { cursor: pointer; color: #0072b2 }
@media (max-width: 760px) { .panels { grid-template-columns: 1fr } }
"""


def document(title: str, *body: Element) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": POLICY}),
        tag("title", title),
    )
    SubElement(head, "style").text = STYLE
    html = tag("html", head, tag("body", *body), lang="en")
    return f"<!doctype html>\n{tostring(html, encoding='unicode', method='html')}\n"


def table(rows: Iterable[Sequence[str | Element]]) -> Element:
    lines = (
        tag("tr", *(tag("td" if i else "th", c) if isinstance(c, str) else c for c in row))
        for i, row in enumerate(rows)
    )
    return tag("div", tag("table", *lines), Class="scroll")


def tag(kind: str, /, *content: str | Element, **attributes: str) -> Element:
    """It holds text or elements, not both. Write `Class` for the attribute of that name."""
    element = Element(kind, {key.lower(): value for key, value in attributes.items() if value})
    element.text = printable("".join(each for each in content if isinstance(each, str)))
    element.extend(each for each in content if not isinstance(each, str))
    return element
