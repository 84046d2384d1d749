"""Tables that read well in a terminal and paste into Markdown."""


def markdown(columns: dict[str, list[str]]) -> str:
    widths = [max(map(len, [title, *cells])) for title, cells in columns.items()]
    lines = [list(columns), ["-" * width for width in widths], *zip(*columns.values(), strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
