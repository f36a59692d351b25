"""`simdist calibrate`. Each command imports what measures as it runs, so that no other one loads PyTorch."""

import typer

app = typer.Typer(rich_markup_mode=None, help="Measure this machine, for cluster.calibration.")
# A command from a file of its own is registered here, as in app.py: app.command("name")(function).
