"""Windows, latent attention, shared experts, T5 and ViT, against closed forms."""

from dataclasses import replace

import pytest

from simdist import ScenarioError
from simdist.job.layer_times import model_flops
from simdist.models.catalog import language_defaults
from simdist.models.kernels import Attention
from simdist.models.layer import Exchange, LayerConfig, kernels_of
from simdist.models.transformer import EncoderDecoder, Transformer, VisionTransformer
from simdist.models.transformer_shape import LLAMA_STYLE, Latent, Shape

HIDDEN, HEADS, FFN, VOCAB, TOKENS = 64, 4, 96, 256, 32
PLAIN = Shape(2, HIDDEN, HEADS, HEADS, 16, FFN, VOCAB, gated=True, tied=False)
LATENT = replace(PLAIN, head_dim=24, latent=Latent(query_rank=40, kv_rank=32, rotary_dim=8, value_dim=16))
DEFAULTS = language_defaults(TOKENS)
CONFIG = LayerConfig(micro_batch=1, seq_len=TOKENS, fused_attention=True)
BLOCK_WEIGHTS = 4 * HIDDEN**2 + 3 * HIDDEN * FFN


def blocks(shape, **config):
    return Transformer(shape, DEFAULTS).layers(replace(CONFIG, **config))[1:-1]


def attention_flops(layer):
    return sum(kernel.flops for kernel in kernels_of(layer.forward) if isinstance(kernel, Attention))


@pytest.mark.parametrize("window", [128, 1024, 4095, 4096, 9000])
def test_a_window_does_the_work_of_the_keys_that_it_shows(window):
    windowed, full = blocks(replace(PLAIN, windows=(window, 0)), seq_len=4096)
    pairs = sum(min(query + 0.5, window) for query in range(4096))
    assert attention_flops(windowed) == pytest.approx(4 * HIDDEN * pairs, rel=1e-3)
    assert attention_flops(full) == 4 * HIDDEN * 4096**2 / 2


def test_standard_attention_gains_nothing_from_a_window():
    windowed, full = blocks(replace(PLAIN, windows=(4, 0)), fused_attention=False)
    assert windowed.forward == full.forward


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("tensor", [1, 2])
def test_latent_attention_does_the_flops_of_its_weights_and_scores(tensor, fused):
    weights = HIDDEN * (40 + 32 + 8) + HEADS * (40 * 24 + 32 * (16 + 16) + 16 * HIDDEN) + 3 * HIDDEN * FFN
    flops = 6 * TOKENS * (weights + TOKENS * HEADS * (24 + 16))
    assert model_flops(blocks(LATENT, tensor=tensor, fused_attention=fused)[:1]) * tensor == flops


def test_tensor_ranks_gather_the_compressed_inputs():
    steps = blocks(LATENT, tensor=2)[0].forward
    first = next(step for step in steps if isinstance(step, Exchange))
    assert first == Exchange("tensor", "all_gather", TOKENS * (40 + 32 + 8) * 4)


def test_dense_blocks_and_shared_experts_stay_out_of_the_exchange():
    shape = replace(PLAIN, experts=4, top_k=2, shared_ffn=48, dense_ffn=200, dense_blocks=frozenset({0}))
    dense, sparse = blocks(shape, expert=2)
    assert dense.forward == blocks(replace(PLAIN, ffn=200))[0].forward
    routed = blocks(replace(shape, shared_ffn=0), expert=2)[1]
    assert model_flops([sparse]) - model_flops([routed]) == 6 * TOKENS * 3 * HIDDEN * 48
    assert [one for one in sparse.tensors if one.expert] == [one for one in routed.tensors if one.expert]
    assert "expert" not in Transformer(replace(shape, layers=1), DEFAULTS).features


def test_more_norms_move_more_bytes():
    saved = [
        blocks(replace(PLAIN, own_style=replace(LLAMA_STYLE, norms=n)))[0].saved_bytes for n in (1, 2, 4)
    ]
    stream = TOKENS * HIDDEN * 4  # a norm saves its input and its normed values; a product, its result
    assert saved == [saved[0], saved[0] + 3 * stream, saved[0] + 7 * stream]


def test_a_decoder_attends_to_its_encoder_and_passes_its_output_on():
    model, targets = EncoderDecoder(replace(PLAIN, encoder=True), DEFAULTS, decoder_layers=3), 8
    layers = model.layers(replace(CONFIG, target_len=targets))
    encoding = TOKENS * (BLOCK_WEIGHTS + 2 * TOKENS * HIDDEN)
    decoding = targets * (BLOCK_WEIGHTS + 2 * targets * HIDDEN)
    crossing = 2 * HIDDEN**2 * (targets + TOKENS) + 2 * targets * TOKENS * HIDDEN
    assert model_flops(layers) == 6 * (2 * encoding + 3 * (decoding + crossing) + targets * HIDDEN * VOCAB)
    assert layers[-3].output_bytes == (TOKENS + targets) * HIDDEN * 4


def test_a_vision_transformer_has_a_token_for_each_patch_and_one_more():
    model = VisionTransformer(replace(PLAIN, encoder=True, lm_head=False), DEFAULTS, patch=8, channels=3)
    layers = model.layers(LayerConfig(micro_batch=1, image_size=32))
    patching = 4 * 16 * 3 * 8**2 * HIDDEN  # the image needs no gradient
    assert model_flops(layers) == patching + 6 * 2 * 17 * (BLOCK_WEIGHTS + 2 * 17 * HIDDEN)
    with pytest.raises(ScenarioError, match=r"training\.image_size"):
        model.layers(LayerConfig(micro_batch=1, image_size=7))


def test_a_vision_tower_is_held_but_not_trained():
    plain, towered = (Transformer(PLAIN, DEFAULTS, idle).layers(CONFIG)[0] for idle in (0, 1000))
    (tower,) = set(towered.tensors) - set(plain.tensors)
    assert (tower.size, tower.trained, towered.forward) == (1000, False, plain.forward)
