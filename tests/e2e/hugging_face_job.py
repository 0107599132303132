"""A tiny job for Hugging Face's Trainer. It runs until it is paused, and three steps after."""

import os
import sys
import time

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from stagewatch.huggingface import StagewatchCallback


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(4, 1)

    def forward(self, features, labels):
        if not self.training:
            time.sleep(1)
        return {"loss": (self.line(features).squeeze(1) - labels).square().mean()}


folder = os.environ["STAGEWATCH_CHECKPOINT_DIR"]
checkpoint = get_last_checkpoint(folder) if "--resume" in sys.argv else None
rows = [{"features": torch.randn(4), "labels": torch.randn(())} for _ in range(64)]
arguments = TrainingArguments(
    folder,
    max_steps=int(checkpoint.rpartition("-")[2]) + 3 if checkpoint else 10**6,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=5,
    save_steps=10**6,
    use_cpu=True,
    report_to=[],
)
trainer = Trainer(
    Model(), arguments, train_dataset=rows, eval_dataset=rows[:8], callbacks=[StagewatchCallback()]
)
trainer.train(resume_from_checkpoint=checkpoint)
