"""`python -m simdist_calibration.fitting STAGE TABLES_DIR` refits one table of constants."""

import argparse
from collections.abc import Callable
from pathlib import Path

from simdist_calibration.fitting import collectives, interval, kernels, runs

# Each stage reads its measurements from a folder, rewrites its constants and prints the errors.
STAGES: dict[str, Callable[[Path], None]] = {
    "kernels": kernels.refit,
    "collectives": collectives.refit,
    "runs": runs.refit,
    "interval": interval.refit,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m simdist_calibration.fitting", description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("tables", type=Path, help="the folder that holds the stage's CSV files")
    arguments = parser.parse_args()
    try:
        STAGES[arguments.stage](arguments.tables)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing")


if __name__ == "__main__":
    main()
