"""A Hugging Face model in a plain loop: alone, under DDP, or under either FSDP."""

import argparse
import contextlib

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--weights", choices=["float32", "bfloat16"], default="float32")
parser.add_argument("--parallel", choices=["ddp", "fsdp", "fsdp1"])
for name, usual in {"batch": 1, "tokens": 1024, "passes": 1, "lora": 0, "shard-group": 0}.items():
    parser.add_argument(f"--{name}", type=int, default=usual)
parser.add_argument("--checkpoint", action="store_true")
options = parser.parse_args()

if options.parallel:
    dist.init_process_group("nccl")
model = AutoModelForCausalLM.from_pretrained(options.folder, dtype=options.weights, use_cache=False).train()
blocks = [one for one in model.modules() if type(one).__name__ in model._no_split_modules]
if options.checkpoint:
    model.gradient_checkpointing_enable()
if options.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=options.lora, target_modules="all-linear"))
if options.parallel == "fsdp":
    mesh = None
    if size := options.shard_group:
        shape = dist.get_world_size() // size, size
        mesh = dist.init_device_mesh("cuda", shape, mesh_dim_names=("replicate", "shard"))
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, getattr(torch, options.weights))
    for module in (*blocks, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
elif options.parallel == "fsdp1":
    model = fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({type(blocks[0])}),
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16),
        device_id=torch.cuda.current_device(),
    )
else:
    model.cuda()
if is_ddp := options.parallel == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
is_cast = options.weights == "float32" and options.parallel in (None, "ddp")
trained = [one for one in model.parameters() if one.requires_grad]
optimizer = torch.optim.AdamW(trained, fused=True)
while True:
    for left in reversed(range(options.passes)):
        tokens = torch.randint(1000, (options.batch, options.tokens), device="cuda")
        with model.no_sync() if is_ddp and left else contextlib.nullcontext():
            with torch.autocast("cuda", torch.bfloat16, enabled=is_cast):
                loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
