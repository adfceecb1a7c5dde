"""A tree of nested regions, shown as text in a terminal and as a diagram in a notebook.

Titles and facts may come from a model file. They are always shown as plain text.
"""

import dataclasses
import html
import importlib.util
import textwrap
from collections.abc import Iterator

MAX_DRAWN_DEPTH, MAX_DRAWN_REGIONS = 24, 400
"""Past these the diagram only counts the regions that it leaves out. The text shows them all."""

_WRAP_COLUMNS = 64
_FILL = {"loop": "#e3f0fa", "cond": "#fdf1dc"}
_BORDER = {"loop": "#0072b2", "cond": "#c98500"}


@dataclasses.dataclass(repr=False, eq=False)
class Region:
    """A function, construct or branch.

    Attributes:
      title: its name.
      kind: "loop" and "cond" are coloured in the diagram.
      facts: (label, text) pairs.
      children: the regions inside it, in order.
    """

    title: str
    kind: str = ""
    facts: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    children: list["Region"] = dataclasses.field(default_factory=list)

    def walk(self) -> Iterator["Region"]:
        """This region and all those inside it, parents first."""
        pending = [self]
        while pending:
            yield (region := pending.pop())
            pending += reversed(region.children)

    def __repr__(self) -> str:
        lines = []
        pending = [(self, "", "")]
        while pending:
            region, lead, indent = pending.pop()
            lines.append(lead + region.title)
            margin = indent + ("│  " if region.children else "   ")
            width = max((len(label) for label, _ in region.facts), default=0)
            lines += [f"{margin}{label:{width}}  {text}" for label, text in region.facts]
            for place, child in enumerate(reversed(region.children)):
                joint, rail = ("├─ ", "│  ") if place else ("└─ ", "   ")
                pending.append((child, indent + joint, indent + rail))
        return "\n".join(map(_printable, lines))

    def to_svg(self) -> str:
        """Draws the regions as nested boxes. Needs the `diagram` extra."""
        try:
            import pygraphviz
        except ImportError as error:
            raise ImportError("Diagrams need Graphviz: pip install 'tf-sluice[diagram]'") from error
        clusters = "".join(_cluster(self, 0, []))
        graph = pygraphviz.AGraph(string=f"graph regions {{ pad=0.1; {clusters} }}")
        return graph.draw(format="svg", prog="osage").decode()

    def _repr_svg_(self) -> str | None:
        return self.to_svg() if importlib.util.find_spec("pygraphviz") else None


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _markup(text: str) -> str:
    lines = textwrap.wrap(_printable(text), _WRAP_COLUMNS, max_lines=8) or [" "]
    # Graphviz expands backslash escapes even in its HTML-like labels.
    return "<br/>".join(html.escape(line).replace("\\", "\\\\") for line in lines)


def _label(region: Region) -> str:
    cell = '<td align="left" balign="left" valign="top"'
    rows = [f'{cell} colspan="2"><b>{_markup(region.title)}</b></td>']
    rows += [
        f'{cell}><font color="#666666">{_markup(label)}</font></td>{cell}>{_markup(text)}</td>'
        for label, text in region.facts
    ]
    table = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<<table border="0" cellspacing="1" cellpadding="1">{table}</table>>'


def _cluster(region: Region, depth: int, drawn: list[Region]) -> Iterator[str]:
    """Graphviz statements for one box: its text, and under that its children in order."""

    def text_box(shown: Region, number: int) -> str:
        font = 'fontname="Helvetica,Arial,sans-serif" fontsize=11'
        return f"n{number} [shape=plain sortv={number} {font} label={_label(shown)}];"

    number = len(drawn)
    drawn.append(region)
    fill, border = _FILL.get(region.kind, "#ffffff"), _BORDER.get(region.kind, "#aaaaaa")
    yield f'subgraph cluster{number} {{ sortv={number}; pack=14; packmode="array_ul1";'
    yield f'style="rounded,filled"; fillcolor="{fill}"; color="{border}";'
    yield text_box(region, number)
    for place, child in enumerate(region.children):
        if depth == MAX_DRAWN_DEPTH or len(drawn) >= MAX_DRAWN_REGIONS:
            left_out = sum(1 for rest in region.children[place:] for _ in rest.walk())
            drawn.append(Region(f"… and {left_out} more"))
            yield text_box(drawn[-1], len(drawn) - 1)
            break
        yield from _cluster(child, depth + 1, drawn)
    yield "}"
