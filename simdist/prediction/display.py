"""How a result shows itself: as its command's output in `print`, and as HTML tables in Jupyter."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar


class Displayed:
    """For a dataclass with `repr=False` that has a view. The package's root says where the views are."""

    views: ClassVar[Callable[[], ModuleType]]  # gives `headline`, `as_text` and `as_html`

    def __repr__(self) -> str:
        """One line, since results also stand in lists and in each other."""
        return f"<{type(self).__name__}: {Displayed.views().headline(self)}>"

    def __str__(self) -> str:
        return str(Displayed.views().as_text(self))

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        printer.text(str(self) if len(printer.stack) == 1 else repr(self))

    def _repr_html_(self) -> str:
        return str(Displayed.views().as_html(self))
