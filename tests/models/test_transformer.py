"""Transformers against their published sizes, and against PyTorch's own counts."""

import pytest

from simdist.job.resolve import resolve
from simdist.models.catalog import MODELS
from simdist.models.layer import Exchange, LayerConfig
from simdist.models.transformer import Transformer
from simdist.scenario.loading import load

# As the released checkpoints count them, a tied head once. BERT is the encoder with its pooler.
PUBLISHED = {
    "bert-base": 109_482_240,
    "bert-large": 335_141_888,
    "gpt2": 124_439_808,
    "gpt2-medium": 354_823_168,
    "gpt2-xl": 1_557_611_200,
    "gpt3-175b": pytest.approx(174.6e9, rel=1e-4),
    "llama2-7b": 6_738_415_616,
    "llama2-13b": 13_015_864_320,
    "llama2-70b": 68_976_648_192,
    "llama3-8b": 8_030_261_248,
    "llama3-70b": 70_553_706_496,
    "llama3-405b": 405_853_388_800,
    "mixtral-8x7b": 46_702_792_704,
    "mixtral-8x22b": 140_620_634_112,
}

BATCH, TOKENS = 3, 16
GPT = {"layers": 2, "hidden": 32, "heads": 4, "ffn": 128, "vocab": 512}
LLAMA = GPT | {"kv_heads": 2, "ffn": 48, "gated": True}
SMALL = {
    "gpt": GPT,
    "untied": GPT | {"tied": False},
    "headless": GPT | {"lm_head": False},
    "llama": LLAMA,
    "wide heads": LLAMA | {"head_dim": 24, "kv_heads": 1},
    "experts": LLAMA | {"experts": 4, "top_k": 2},
    "experts with biases": GPT | {"experts": 4, "top_k": 1},
}


def resolved(model, changes=None):
    cluster = {"gpu": "h100-sxm", "gpus_per_node": 4}
    training = {"micro_batch": BATCH, "seq_len": TOKENS}
    return resolve(load({"model": model, "cluster": cluster, "training": training}, changes or {}))


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if isinstance(model, Transformer)])
def test_built_in_models_have_their_published_size(name):
    assert resolved(name).parameters == PUBLISHED[name]


def test_gpt3_does_the_flops_that_megatron_counts():
    tokens, layers, hidden, vocab = 2048, 96, 12_288, 50_257
    # Narayanan et al. (2021), equation 3, without recomputation.
    flops = 72 * tokens * layers * hidden**2 * (1 + tokens / (6 * hidden) + vocab / (12 * layers * hidden))
    result = resolved("gpt3-175b", {"training": {"seq_len": tokens, "recompute": "full"}})
    assert result.flops_per_sample == pytest.approx(flops, rel=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {"parallel.tensor": 2},
        {"parallel": {"tensor": 2, "sequence": True, "tensor_overlap": True}},
        {"parallel.context": 4},
        {"parallel.expert": 4},
        {"parallel": {"expert": 2, "tensor": 2}},
        {"parallel": {"expert": 4, "tensor": 2}},
        {"software.attention": "standard", "training.recompute": "selective"},
    ],
)
def test_a_layout_neither_makes_nor_loses_flops(changes):
    assert resolved(SMALL["experts"], changes).flops_per_sample == resolved(SMALL["experts"]).flops_per_sample


def exchanges(name, **config):
    block = MODELS[name].layers(LayerConfig(micro_batch=1, value_bytes=2, seq_len=1024, **config))[1]
    return [
        [(step.op, step.size_bytes) for step in steps if isinstance(step, Exchange)]
        for steps in (block.forward, block.backward)
    ]


STREAM_BYTES = 1024 * 4096 * 2


def test_tensor_parallelism_all_reduces_twice_each_way():
    assert exchanges("llama3-8b", tensor=4) == [[("all_reduce", STREAM_BYTES)] * 2] * 2


def test_sequence_parallelism_gathers_the_inputs_again_for_their_weight_gradients():
    gather, scatter = ("all_gather", STREAM_BYTES), ("reduce_scatter", STREAM_BYTES)
    assert exchanges("llama3-8b", tensor=4, sequence=True) == [
        [gather, scatter] * 2,
        [gather, gather, scatter] * 2,
    ]


def test_ring_attention_passes_on_everyone_elses_keys_and_values():
    others = 2 * 768 * 8 * 128 * 2
    assert exchanges("llama3-8b", context=4) == [[("send_recv", others)], [("send_recv", 2 * others)]]


def test_each_token_travels_to_two_experts_and_back():
    assert exchanges("mixtral-8x7b", expert=8) == [[("all_to_all", 2 * STREAM_BYTES)] * 2] * 2


def test_the_vocabulary_is_padded_to_divide_among_tensor_ranks():
    embedding = MODELS["gpt3-175b"].layers(LayerConfig(micro_batch=1, seq_len=2048, tensor=8))[0]
    assert embedding.tensors[0].shape == (51_200 // 8, 12_288)


@pytest.fixture(scope="module")
def reference():
    return pytest.importorskip("tests.models.torch_transformer")


@pytest.mark.parametrize("attention", ["standard", "flash2"])
@pytest.mark.parametrize("name", SMALL)
def test_parameters_and_flops_are_pytorchs(reference, name, attention):
    ours = resolved(SMALL[name], {"software.attention": attention})
    net = reference.Decoder(ours.scenario.model, TOKENS)
    assert ours.parameters == sum(tensor.numel() for tensor in net.parameters())
    assert ours.flops_per_sample * BATCH == reference.training_flops(net, BATCH, TOKENS)


@pytest.mark.parametrize("name", ["gpt", "llama"])
def test_lora_trains_only_its_adapters(reference, name):
    ours = resolved(SMALL[name], {"training.lora_rank": 4})
    net = reference.Decoder(ours.scenario.model, TOKENS, lora_rank=4)
    trained = [tensor for layer in ours.job.stage_layers(0) for tensor in layer.tensors if tensor.trained]
    assert sum(tensor.size for tensor in trained) == sum(
        p.numel() for p in net.parameters() if p.requires_grad
    )
    assert ours.parameters == sum(p.numel() for p in net.parameters() if not p.requires_grad)
    assert ours.flops_per_sample * BATCH == reference.training_flops(net, BATCH, TOKENS)
