"""The formats that people store, and their versions. docs/architecture.md says when one must go up."""

import re
from dataclasses import dataclass

from simdist.formatting import shown

_WHOLE = re.compile(r"([1-9][0-9]{0,8})([.,]0{0,2})?")  # spreadsheets and pandas may add decimals

RELEASE = "0.1.0"  # of simdist itself


@dataclass(frozen=True)
class Format:
    noun: str
    key: str  # the key or the column that holds a file's version
    version: int  # the newest, which is the one written

    @property
    def stamp(self) -> dict[str, int]:
        return {self.key: self.version}

    def check(self, written: object) -> None:
        """Raises `ValueError` unless this simdist reads that version. A blank is the first."""
        if written not in (None, "") and not _number(written):
            raise ValueError(f"{self.key}: expected {self.version}, not {shown(written)}")
        self.refuse_newer(written)

    def refuse_newer(self, written: object) -> None:
        """Comes before any other check: what looks like a fault may be right in a later version."""
        if (version := _number(written)) > self.version:
            raise ValueError(
                f"written in version {version} of the {self.noun} format, "
                f"and this simdist reads up to version {self.version}; upgrade simdist"
            )


SCENARIO = Format("scenario", "version", 1)
PROFILE = Format("profile", "profile_version", 1)
CALIBRATION = Format("calibration", "version", 1)
CAPTURE = Format("capture", "capture_version", 1)
SWEEP = Format("sweep", "sweep_version", 1)


def _number(written: object) -> int:
    """0 for what is no version."""
    match = _WHOLE.fullmatch(str(written).strip())
    return int(match[1]) if match else 0
