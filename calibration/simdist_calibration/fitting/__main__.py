"""Refits the constants in `simdist/cost/data`, from the bottom up."""

import argparse
from collections.abc import Callable
from pathlib import Path

from simdist.cost.constants import trying
from simdist_calibration.fitting import collectives, interval, kernels, runs
from simdist_calibration.fitting.solver import priors_of

# In order. Each stage rewrites its constants and prints how well they fit.
FROM_TABLES: dict[str, Callable[[Path], None]] = {"kernels": kernels.refit, "collectives": collectives.refit}
FROM_SHIPPED_RUNS: dict[str, Callable[[], None]] = {"runs": runs.refit, "interval": interval.refit}


def main() -> None:
    """Runs the stage that the command line names, or all of them in order."""
    stages = [*FROM_TABLES, *FROM_SHIPPED_RUNS]
    parser = argparse.ArgumentParser(prog="python -m simdist_calibration.fitting", description=__doc__)
    parser.add_argument("stage", choices=["all", *stages])
    parser.add_argument("tables", type=Path, nargs="?", help="the folder of kernel and collective timings")
    arguments = parser.parse_args()
    for stage in stages if arguments.stage == "all" else [arguments.stage]:
        if stage in FROM_SHIPPED_RUNS:
            FROM_SHIPPED_RUNS[stage]()
        elif arguments.tables is None:
            parser.error(f"the {stage} stage needs the folder of timings")
        else:
            try:
                with trying(priors_of(runs.run_keys())):  # so that nothing of an earlier fit comes down
                    FROM_TABLES[stage](arguments.tables)
            except FileNotFoundError as error:
                parser.error(f"{error.filename} is missing")


if __name__ == "__main__":
    main()
