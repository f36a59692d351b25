"""The scenarios that ship with the package, which run by name from any folder."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


def examples() -> dict[str, Path]:
    """Each example's file, by its name."""
    in_wheel, in_checkout = _PACKAGE / "examples", _PACKAGE.parent / "scenarios"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
