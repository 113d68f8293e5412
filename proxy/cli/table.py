"""Prints tables and notes on the terminal."""

from collections.abc import Iterable, Sequence

MAX_CELL_WIDTH = 160


def printable(text: str) -> str:
    """Replaces unprintable characters with spaces, so that untrusted text cannot move the cursor or start a line."""
    return "".join(char if char.isprintable() else " " for char in text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [[printable(str(cell)[:MAX_CELL_WIDTH]) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"Note: {printable(note)}")
