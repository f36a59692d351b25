"""What is handed over to be copied: a scenario, or a program's arguments."""

import re
import shlex

from rich.console import Group
from rich.text import Text

from simdist.analysis.search.launching import Launch
from simdist.views.terminal import text


def arguments_view(whose: str, launch: Launch) -> Group:
    """Takes a launch that has arguments."""
    *first, last = re.split(r" (?=--)", shlex.join(launch.arguments))
    heading = f"{whose} for {launch.program}, beside your arguments for model, data and precision:"
    omitted = [text(f"Timed, but yours to set: {', '.join(launch.omitted)}.")] * bool(launch.omitted)
    return Group(verbatim(heading, [*(f"{flag} \\" for flag in first), last]), *omitted)


def verbatim(heading: str, lines: list[str]) -> Group:
    """Never wrapped, so that it can be copied."""
    kept = (Text(text(f"  {line}").plain, no_wrap=True, overflow="ignore") for line in lines)
    return Group(text(heading, "dim"), *kept)
