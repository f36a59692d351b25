"""Arguments in, views out."""

from simdist.cli.app import main

__all__ = ["main"]
