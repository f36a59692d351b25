"""Hands launches to the parsers of Megatron-Core 0.21 and torchtitan 0.2.2, with no GPU.

It runs as a process of its own, since both must be told that their GPU libraries are there:
`python real_parsers.py PROGRAM < launches.json` prints what each launch was parsed as, or its `error`.
"""

import contextlib
import io
import json
import os
import sys
import traceback
import types
import typing
import warnings
from unittest import mock

import torch
import torch._inductor.compile_fx  # before it could take the stand-in for Triton itself
import typing_extensions

# Imported, but not used in parsing.
_STOOD_IN = "triton", "triton.language", "torchtitan.protocols.train_spec"
_CAPABILITIES = {"volta": 7, "turing": 7, "ampere": 8, "ada": 8, "hopper": 9, "blackwell": 10}


def megatron(launch):
    """What it prints at the start of a run, and the blocks of each chunk."""
    from megatron.training import argument_utils, arguments

    major = _CAPABILITIES[launch["generation"]]
    with (
        mock.patch("sys.argv", ["pretrain_gpt.py", *launch["arguments"]]),
        mock.patch("torch.cuda.get_device_properties", return_value=types.SimpleNamespace(major=major)),
        mock.patch("torch.cuda.get_device_capability", return_value=(major, 0)),
        mock.patch.object(arguments, "is_te_min_version", return_value=True),
        mock.patch("megatron.core.transformer.transformer_config.is_te_min_version", return_value=True),
        contextlib.redirect_stdout(io.StringIO()) as log,
    ):
        args = arguments.validate_args(arguments.parse_args())
        # Without Transformer Engine, the configuration would refuse its rotary kernel.
        args.apply_rope_fusion = False
        config = argument_utils.core_transformer_config_from_args(args)
        whole = argument_utils.pretrain_cfg_container_from_args(args)
        whole.optimizer.validate()
        whole.optimizer.validate_run(
            ddp_config=whole.ddp, use_torch_fsdp2=False, ckpt_format=args.ckpt_format
        )
        arguments._print_args("arguments", args)
    stages, virtual = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size
    chunks = range(virtual) if virtual else [None]
    blocks = [_megatrons_blocks(config, chunk, stage) for chunk in chunks for stage in range(stages)]
    return {"log": log.getvalue(), "blocks": blocks}


def _megatrons_blocks(config, chunk, stage):
    from megatron.core.transformer.transformer_block import get_num_layers_to_build

    virtual = config.virtual_pipeline_model_parallel_size
    with mock.patch.multiple(
        "megatron.core.parallel_state",
        get_pipeline_model_parallel_rank=lambda: stage,
        get_virtual_pipeline_model_parallel_world_size=lambda: virtual,
    ):
        return get_num_layers_to_build(config, chunk, stage)


def torchtitan(launch):
    """Its configuration, whether it applies FSDP and the experts' overlap, and the blocks of each chunk."""
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims, dual_pipe_v, pipeline_parallel
    from torchtitan.protocols.model_converter import _registry_model_converter_cls as converters

    config = ConfigManager().parse_args(launch["arguments"])
    assert set(config.model.converters) <= set(converters)
    axes = "data_parallel_replicate data_parallel_shard context_parallel tensor_parallel pipeline_parallel"
    axes += " expert_parallel expert_tensor_parallel"
    degrees = (getattr(config.parallelism, f"{axis}_degree") for axis in axes.split())
    dims, blocks = ParallelDims(*degrees, launch["gpus"]), [launch["layers"]]
    assert config.training.seq_len % dims.seq_len_divisor == 0
    if dims.pp_enabled:
        with (
            mock.patch.object(pipeline_parallel, "pipeline_module_split", return_value=([], [])) as split,
            mock.patch.object(pipeline_parallel, "build_pipeline_schedule"),
            mock.patch.object(ParallelDims, "get_mesh"),
        ):
            model = types.SimpleNamespace(n_layers=launch["layers"])
            pipeline_parallel.pipeline_llm(None, dims, config, None, model, None, None)
        parts = split.call_args.args[-1]
        layers = [f"layers.{index}" for index in range(launch["layers"])]
        assert [name for part in parts for name in part] == ["tok_embeddings", *layers, "norm", "output"]
        blocks = [sum(name in layers for name in part) for part in parts]
    return {
        "config": config.to_dict(),
        "has_fsdp": dims.fsdp_enabled,
        "overlaps_experts": dual_pipe_v.get_dual_pipe_v_flag(config, dims),
        "blocks": blocks,
    }


def _outcome(parse, launch):
    try:
        with mock.patch.dict(os.environ, launch["environment"], WORLD_SIZE=str(launch["gpus"])):
            return parse(launch)
    except (Exception, SystemExit):
        return {"error": traceback.format_exc(-2)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    typing.override = typing_extensions.override  # all that Megatron's parser needs of Python 3.12
    for name in _STOOD_IN:
        sys.modules[name] = mock.MagicMock(__version__="3.6.0", __spec__=torch.__spec__)
    parser = {"megatron": megatron, "torchtitan": torchtitan}[sys.argv[1]]
    with contextlib.redirect_stdout(sys.stderr):
        outcomes = [_outcome(parser, launch) for launch in json.load(sys.stdin)]
    print(json.dumps(outcomes))
