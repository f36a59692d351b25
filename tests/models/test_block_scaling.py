"""Training in mxfp8 and nvfp4: where it runs, what its casts move, and what it keeps."""

from itertools import pairwise

import pytest

from simdist import ScenarioError, predict
from simdist.models.block_scaling import RECIPES
from simdist.models.catalog import MODELS
from simdist.models.kernels import Matmul, Pointwise
from simdist.models.layer import Exchange, LayerConfig, kernels_of
from simdist.models.model_code import model_code

TOKENS, HIDDEN, FFN, QKV = 4096, 4096, 14336, 6144  # of llama3-8b
INPUTS, OUTPUTS = TOKENS * (3 * HIDDEN + FFN), TOKENS * (QKV + 2 * HIDDEN + 2 * FFN)  # of a block's matrices
WEIGHTS = HIDDEN * (QKV + HIDDEN + 3 * FFN)
MXFP8, NVFP4 = 33 / 32, 9 / 16


def result(precision, gpu="b200", **keys):
    job = {"model": "llama3-8b", "cluster.gpu": gpu, "software": "megatron", "sync.sharding": "zero1"}
    return predict(job | {"training": {"precision": precision, "seq_len": TOKENS, "micro_batch": 1}} | keys)


def block(library=None, precision=None, **more):
    code, scaling = model_code("megatron", 2026, ()), RECIPES.get((library, precision))
    config = LayerConfig(1, 2, seq_len=TOKENS, fused_attention=True, code=code, scaling=scaling, **more)
    return MODELS["llama3-8b"].layers(config)[1]


def swept_bytes(layer):
    kernels = kernels_of(layer.forward + layer.backward)
    return sum(one.size_bytes for one in kernels if isinstance(one, Pointwise))


@pytest.mark.parametrize(
    ("precision", "gpu"),
    [("mxfp8", "h100-sxm"), ("nvfp4", "h100-sxm"), ("mxfp8", "mi300x"), ("nvfp4", "mi355x"), ("mxfp8", "t4")],
)
def test_a_card_without_the_units_refuses(precision, gpu):
    with pytest.raises(ScenarioError) as caught:
        result(precision, gpu)
    assert [problem.key for problem in caught.value.problems] == ["training.precision"]


@pytest.mark.parametrize(
    ("gpu", "precisions"),
    [("b200", "bf16 mxfp8 nvfp4"), ("gb300", "bf16 mxfp8 nvfp4"), ("mi355x", "bf16 mxfp8")],
)
def test_each_narrower_format_is_faster_but_by_less_than_its_peak(gpu, precisions):
    keys = {"training.micro_batch": 2, "training.accumulation": 8}
    seconds = [result(precision, gpu, **keys).step_s for precision in precisions.split()]
    assert all(1.1 < wide / narrow < 1.7 for wide, narrow in pairwise(seconds))


def test_casts_cost_a_small_model_more_than_its_products_gain():
    job = {"model.mlp": [256] * 5, "cluster": {"gpu": "b200", "gpus_per_node": 1}}
    wide, narrow = (predict(job | {"training.precision": one}).step_s for one in ("bf16", "mxfp8"))
    assert narrow > wide


@pytest.mark.parametrize(
    ("library", "precision", "moved_bytes"),
    [
        # Each input and gradient is read once for two copies; attention's output is read again to go back.
        ("transformer-engine", "mxfp8", (INPUTS + OUTPUTS) * (2 + 2 * MXFP8) + 2 * TOKENS * HIDDEN),
        ("transformer-engine", "nvfp4", (INPUTS + OUTPUTS) * (4 + 2 * NVFP4) + 4 * TOKENS * HIDDEN),
        # Both operands of each of the three products are cast for it alone.
        ("torchao", "mxfp8", 2 * (INPUTS + OUTPUTS + WEIGHTS) * (2 + MXFP8)),
    ],
)
def test_what_the_casts_move(library, precision, moved_bytes):
    assert swept_bytes(block(library, precision)) - swept_bytes(block()) == pytest.approx(moved_bytes)


@pytest.mark.parametrize(
    ("library", "precision", "value_bytes"),
    [("transformer-engine", "mxfp8", MXFP8), ("torchao", "nvfp4", NVFP4), ("torchao", "mxfp8", 2)],
)
def test_inputs_are_saved_as_copies_except_the_one_that_attention_keeps(library, precision, value_bytes):
    spared_bytes = block().saved_bytes - block(library, precision).saved_bytes
    assert spared_bytes == pytest.approx(TOKENS * (2 * HIDDEN + FFN) * (2 - value_bytes))


@pytest.mark.parametrize(("library", "value_bytes"), [("transformer-engine", MXFP8), ("torchao", 2)])
def test_only_transformer_engine_gathers_the_copies(library, value_bytes):
    steps = block(library, "mxfp8", tensor=2, sequence=True).forward
    sizes = {one.op: one.size_bytes for one in steps if isinstance(one, Exchange)}
    assert sizes == {"all_gather": TOKENS * HIDDEN * value_bytes, "reduce_scatter": TOKENS * HIDDEN * 2}


def test_the_head_stays_in_16_bits():
    config = LayerConfig(1, 2, seq_len=TOKENS, scaling=RECIPES["transformer-engine", "nvfp4"])
    head = MODELS["llama3-8b"].layers(config)[-1]
    assert not any(one.quantized for one in kernels_of(head.forward) if isinstance(one, Matmul))
    assert not any(tensor.scaling for tensor in head.tensors)


@pytest.mark.parametrize(("precision", "extra_bytes"), [("mxfp8", 2 * MXFP8 - 2), ("nvfp4", 2 * NVFP4)])
def test_megatron_keeps_two_copies_of_each_matrix(precision, extra_bytes):
    wide, narrow = (result(one).to_dict()["memory_by_part"]["weights"] for one in ("bf16", precision))
    assert narrow - wide == pytest.approx(32 * WEIGHTS * extra_bytes, rel=1e-3)
