"""The weights of a vision tower, and of the projector that joins it to a language model."""

from itertools import pairwise

from simdist.models.blocks import stack
from simdist.models.layer import Setting
from simdist.readers.hf_config.config import Config
from simdist.readers.hf_config.shapes import block_shape


def tower_parameters(config: Config, text_hidden: int) -> int:
    """Without the norms and biases outside its blocks, which come to a few thousand."""
    shape, patch = block_shape(config), config.size("patch")
    block = stack(shape, Setting(micro_batch=1, seq_len=1))[0]
    blocks = (shape.layers + config.flag("pooling_block")) * sum(tensor.size for tensor in block.tensors)
    pixels = config.size("channels") * config.size("frames") * patch**2
    positions = config.amount("positions") or (config.amount("image") // patch) ** 2

    known = {"text": text_hidden, "merged": shape.hidden * config.size("merge") ** 2}
    widths = [known.get(name) or config.size(name) for name in config.fixed("projector")]
    projector = sum(inputs * outputs for inputs, outputs in pairwise(widths))
    projectors = 1 + len(config.entries("extra_projectors", int))
    return blocks + (pixels + positions) * shape.hidden + projectors * projector
