"""Tables that read well in a terminal and paste into Markdown."""

import re


def markdown(columns: dict[str, list[str]]) -> str:
    widths = [max(map(len, [title, *cells])) for title, cells in columns.items()]
    lines = [list(columns), ["-" * width for width in widths], *zip(*columns.values(), strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def table_of(rows: list[dict[str, str]]) -> str:
    """From rows with the same titles. A column that is empty throughout is left out."""
    columns = {title: [row[title] for row in rows] for title in rows[0]}
    return markdown({title: cells for title, cells in columns.items() if any(cells)})


def printable(text: str) -> str:
    """Spell out line breaks, control characters and bytes that are no character."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def escaped(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word already is."""
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def with_interval(value: float, interval: list[float] | None) -> str:
    return f"{value:+.4f} ({interval[0]:+.4f} to {interval[1]:+.4f})" if interval else f"{value:+.4f}"
