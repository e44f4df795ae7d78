"""Tables for a notebook to display."""

from collections.abc import Iterable, Sequence


def as_html(caption: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    from html import escape

    def line(tag: str, cells: Sequence[object]) -> str:
        inner = (f'<{tag} style="text-align: left">{escape(str(x))}</{tag}>' for x in cells)
        return f"<tr>{''.join(inner)}</tr>"

    paragraphs = "".join(f"<p>{escape(each)}</p>" for each in caption.splitlines())
    body = "".join(line("td", row) for row in rows)
    return paragraphs + (f"<table>{line('th', headings)}{body}</table>" if body else "")
