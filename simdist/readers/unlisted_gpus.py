"""The way on, when a file names a GPU that is not built in."""

import re

from simdist.hardware.gpus import gpus_called
from simdist.scenario.values import shown

# Variants, by the listed family that has the same chip. Their clocks, units or links differ.
_SAME_CHIP = {
    "a10g": "a10",
    "a800": "a100",
    "h800": "h100",
    "l40": "l40s",
    "gb200": "b200",
    "mi250": "mi250x",
}


def unlisted_gpu(name: str) -> str:
    """The warning."""
    nearest = " or ".join(_nearest(name.lower()))
    choice = f"the nearest ({nearest})" if nearest else "one of `simdist list gpus`"
    return (
        f"Its GPU, {shown(name)}, is no single built-in one. Name {choice} with "
        "`--set cluster.gpu=NAME --force`, or give its datasheet's figures as cluster.gpu."
    )


def _nearest(name: str) -> list[str]:
    words = [_SAME_CHIP.get(word, word) for word in re.findall(r"[a-z0-9]+", name)]
    families = (gpus_called(word) for word in words if re.fullmatch(r"[a-z]+\d+[a-z]?", word))
    return gpus_called(" ".join(words)) or next(filter(None, families), [])
