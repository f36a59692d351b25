"""Hugging Face's Trainer with PEFT. Its samples are of several lengths, and padded."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments


def padded(samples):
    tokens = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)
    return {
        "input_ids": tokens,
        "attention_mask": (tokens > 0).long(),
        "labels": tokens.where(tokens > 0, -100),
    }


model = get_peft_model(AutoModelForCausalLM.from_pretrained(sys.argv[1]), LoraConfig(r=8, lora_dropout=0.05))
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    gradient_checkpointing=True,
    bf16=True,
    max_steps=100,
    logging_steps=1,
    save_steps=1,
    remove_unused_columns=False,
    fsdp="--fsdp" in sys.argv or None,
)
samples = [torch.randint(1, 1000, (512 - 8 * (index % 5),)) for index in range(64)]
Trainer(model, arguments, data_collator=padded, train_dataset=samples).train()
model.save_pretrained("out")
