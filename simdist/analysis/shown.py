"""How a result shows itself: as its command's output in `print`, and as HTML tables in Jupyter."""

from types import ModuleType
from typing import Any


class Shown:
    """For a dataclass with `repr=False` that has a view in `simdist.views.results`."""

    def __repr__(self) -> str:
        """One line, since results also stand in lists and in each other."""
        return f"<{type(self).__name__}: {_views().headline(self)}>"

    def __str__(self) -> str:
        return str(_views().as_text(self))

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        printer.text(str(self) if len(printer.stack) == 1 else repr(self))

    def _repr_html_(self) -> str:
        return str(_views().as_html(self))


def _views() -> ModuleType:
    """The one place where analysis reaches up to the views, and only once a result is looked at."""
    from simdist.views import results

    return results
