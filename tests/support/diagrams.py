"""Draws the manual's state diagrams from the supervisor's tables. `make diagrams` runs this."""

import re

from rig import REPO

from genswap.supervisor.model.states import TABLES

PAGE = REPO / "docs/architecture.md"


def diagram(table):
    lines = [f"[*] --> {next(iter(table.moves))}"]
    for old, row in table.moves.items():
        lines += [f"{old} --> {new}: {cause}".removesuffix(": ") for new, cause in row.items()]
    return "```mermaid\nstateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines) + "```\n"


def redrawn(text):
    """A page with the diagram after each `<!-- states of a NAME -->` brought up to date."""
    for table in TABLES:
        marker = f"<!-- states of a {table.name} -->\n"
        text = re.sub(f"{marker}(```mermaid.*?```\n)?", marker + diagram(table), text, flags=re.S)
    return text


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text()))
