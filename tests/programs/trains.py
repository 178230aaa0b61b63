"""Trains a tiny GPT-2 twice with the Trainer, plain and watched, and prints the losses of each."""

import contextlib

import torch
from datasets import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import mapdoctor


def losses():
    set_seed(0)
    tokens = torch.randint(50, (64, 8)).tolist()
    data = Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_layer=1, n_head=1, n_embd=8))
    settings = {"dataloader_num_workers": 2, "num_train_epochs": 2, "logging_steps": 1, "save_strategy": "no"}
    arguments = TrainingArguments("model", use_cpu=True, report_to=[], disable_tqdm=True, **settings)
    trainer = Trainer(model, arguments, train_dataset=data)
    with contextlib.redirect_stdout(None):
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


print(losses())
with mapdoctor.watch(out="out"):
    print(losses())
