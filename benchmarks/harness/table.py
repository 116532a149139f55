"""Prints results row by row, as Markdown that also lines up in a terminal."""

from collections.abc import Mapping


class Table:
    """`columns` gives each title a width, for text, or a format such as ".2f", for numbers."""

    def __init__(self, columns: Mapping[str, int | str]) -> None:
        self._columns = [
            (max(len(title), kind), None) if isinstance(kind, int) else (max(len(title), 7), kind)
            for title, kind in columns.items()
        ]
        self.row(*columns)
        self.row(*("-" * (width - 1) + (":" if form else "-") for width, form in self._columns))

    def row(self, *cells: object) -> None:
        """A text may stand in any column."""
        texts = []
        for cell, (width, form) in zip(cells, self._columns, strict=True):
            text = cell if isinstance(cell, str) else format(cell, form or "")
            texts.append(text.rjust(width) if form else text.ljust(width))
        print(f"| {' | '.join(texts)} |", flush=True)
