"""The described transformer against the real one: tiny models of transformers and PEFT, on the CPU."""

import json
from collections import Counter
from fnmatch import fnmatch
from functools import cache
from itertools import product
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest

import simdist
from simdist.job.resolve import resolve
from simdist.models.hf_config import known_types
from simdist.models.hf_models import load_model
from simdist.models.kernels import Matmul
from simdist.models.layer import kernels_of

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode

BATCH, TOKENS, RANK = 2, 48, 8
SIZES = {"hidden_size": 256, "num_attention_heads": 4, "vocab_size": 520, "use_cache": False}
GATED = SIZES | {"intermediate_size": 384, "num_key_value_heads": 2}
FAMILIES = {
    "llama": GATED,
    "qwen3": GATED | {"head_dim": 96},
    "gemma3_text": GATED | {"head_dim": 96},
    "mixtral": GATED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    # The CPU has no fused attention with dropout.
    "gpt2": SIZES | {"attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0},
    "bert": SIZES | {"intermediate_size": 384, "attention_probs_dropout_prob": 0.0},
}
METHODS = {
    "full": {"training.master_weights": "none"},
    "lora": {"training.lora_rank": RANK},
    "checkpointed": {"training.master_weights": "none", "training.recompute": "full"},
    "checkpointed-lora": {"training.lora_rank": RANK, "training.recompute": "full"},
}
# The description leaves out what is small beside a token's state: norms' statistics, indices, rotary tables.
TOLERANCES = {"trained_parameters": 0, "product_flops": 0, "saved_bytes": 0.01}

# Where the description is known to differ, as patterns of cases. Each must be struck out once it is mended.
DIFFERENCES = {
    "the first block's input needs no gradient under LoRA, unless it is checkpointed": [
        "model/*/lora/product_flops",
        "model/*/lora/saved_bytes",
    ],
    "PEFT adapts the router too, and adds each adapter into the experts' weights twice": [
        "*/mixtral/*lora/trained_parameters",
        "*/mixtral/*lora/product_flops",
        "block/mixtral/lora/saved_bytes",
    ],
    "BERT's pooler is counted, though the masked language model has none": [
        "model/bert/*/trained_parameters",
    ],
    "PEFT adapts the layer before BERT's head too": ["model/bert/checkpointed-lora/*"],
}


def cuda_dropout(tensor, p=0.5, training=True, inplace=False):
    """The operator that CUDA takes, whose mask is a byte a value. The CPU's has the tensor's type."""
    return torch.native_dropout(tensor, p, True)[0] if p and training else tensor


def grouped_flops(left, right, *_, out_shape, **__):
    """Each row, or each of the summed columns, belongs to one expert."""
    return 2 * left[-2] * left[-1] * right[-1]


def real_step(model, method):
    """One forward and backward pass. Fused attention is no product here."""
    if "training.recompute" in METHODS[method]:
        model.gradient_checkpointing_enable()
    if "training.lora_rank" in METHODS[method]:
        model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear"))
    tokens, saved = torch.randint(SIZES["vocab_size"], (BATCH, TOKENS)), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten._grouped_mm: grouped_flops})
    with counter, patch.object(torch.nn.functional, "dropout", cuda_dropout):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = model.train()(input_ids=tokens, labels=tokens).loss
        loss.backward()
    resident = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    flops = counter.get_flop_counts()["Global"]
    return Counter(
        trained_parameters=sum(one.numel() for one in model.parameters() if one.grad is not None),
        product_flops=sum(count for operator, count in flops.items() if "attention" not in str(operator)),
        saved_bytes=sum(storage.nbytes() for address, storage in saved.items() if address not in resident),
    )


def described_step(folder, method):
    scenario = {
        "model.hf_config": folder,
        "cluster": {"gpu": "h100-sxm", "gpus_per_node": 1},
        "training": {"micro_batch": BATCH, "seq_len": TOKENS, "precision": "bf16"},
    }
    (chunk,) = resolve(simdist.override(scenario, METHODS[method])).job.chunks
    layers = [timed.layer for timed in chunk]
    tensors = [tensor for layer in layers for tensor in layer.tensors]
    kernels = [kernel for layer in layers for kernel in kernels_of(layer.forward + layer.backward)]
    return Counter(
        trained_parameters=sum(tensor.size for tensor in tensors if tensor.trained and not tensor.tied),
        product_flops=sum(kernel.flops for kernel in kernels if isinstance(kernel, Matmul)),
        saved_bytes=sum(layer.saved_bytes for layer in layers),
    )


@cache
def steps(family, method, blocks):
    """The described one and the real one."""
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=blocks, **FAMILIES[family])
    kind = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    model = kind.from_config(config, dtype=torch.bfloat16)
    model.config.architectures = [type(model).__name__]
    with TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        return described_step(folder, method), real_step(model, method)


def cases():
    for case in product(("model", "block"), FAMILIES, METHODS, TOLERANCES):
        name = "/".join(case)
        known = [why for why, patterns in DIFFERENCES.items() if any(fnmatch(name, one) for one in patterns)]
        marks = [pytest.mark.xfail(reason=why, strict=True, raises=AssertionError) for why in known]
        yield pytest.param(*case, id=name, marks=marks)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:fan_in_fan_out")
@pytest.mark.parametrize(("part", "family", "method", "quantity"), list(cases()))
def test_a_step_is_what_transformers_and_peft_do(part, family, method, quantity):
    """Of a model of two blocks, and of its second block alone, which is what a large model consists of."""
    described, real = (step[quantity] for step in steps(family, method, blocks=2))
    if part == "block":
        less_described, less_real = (step[quantity] for step in steps(family, method, blocks=1))
        described, real = described - less_described, real - less_real
    assert real > 0
    assert described == pytest.approx(real, rel=TOLERANCES[quantity])


def written(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "family",  # Mamba's have no attention at all
    [
        one
        for one in known_types("families")
        if one in transformers.CONFIG_MAPPING and not one.strip("2").endswith("mamba")
    ],
)
def test_a_family_has_pytorchs_attention_if_its_class_does(family, tmp_path):
    real = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[family]]._supports_sdpa
    assert (
        load_model(
            written(tmp_path, model_type=family, head_dim=64, num_experts_per_tok=2)
        ).shape.style.has_sdpa
        == real
    )


@pytest.mark.parametrize("wrapper", known_types("towers"))
def test_a_wrapper_ties_its_head_as_its_class_does(wrapper, tmp_path):
    settings = [{}, {"tie_word_embeddings": True}, {"tie_word_embeddings": False}]
    for outer, inner in product(settings, settings):
        written(tmp_path, model_type=wrapper, text_config={"num_hidden_layers": 1, **inner}, **outer)
        real = transformers.AutoConfig.from_pretrained(tmp_path).tie_word_embeddings
        assert load_model(tmp_path).shape.tied == real, (outer, inner)
