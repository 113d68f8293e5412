"""Columns for the terminal."""

from collections.abc import Iterable, Sequence

WIDEST_CELL = 160


def printable(text: str) -> str:
    """A provider's or a caller's words must not be able to move the cursor or begin a line."""
    return "".join(char if char.isprintable() else " " for char in text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [[printable(str(cell)[:WIDEST_CELL]) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"Note: {printable(note)}")
