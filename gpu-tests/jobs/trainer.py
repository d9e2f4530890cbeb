"""Hugging Face's Trainer, with LoRA and checkpointing, on texts of many lengths."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from jobs.common import DRY_RUN, Workload, scaled
from jobs.models import qwen3_model

BATCH = 2
IGNORED_LABEL = -100


def collate(texts: list[Tensor]) -> dict[str, Tensor]:
    labels = pad_sequence(texts, batch_first=True, padding_value=IGNORED_LABEL)
    return {"input_ids": labels.clamp(min=0), "labels": labels, "attention_mask": labels >= 0}


@dataclass
class TrainerJob(Workload):
    options: dict[str, Any] = field(default_factory=lambda: {"gradient_checkpointing": True})

    def use_fsdp_offload(self) -> None:
        # The Trainer shards only as a rank of a launcher, and then prefers FSDP's checkpointing.
        os.environ["LOCAL_RANK"] = "0"
        config = {"cpu_offload": True, "activation_checkpointing": True}
        self.options = {"fsdp": True, "fsdp_config": config}

    def run(self, steps: int, after_step: Callable[[Tensor], None]) -> None:
        from transformers import Trainer, TrainingArguments

        around_passes = self.around_passes

        class Reporting(Trainer):
            def training_step(self, *arguments: Any, **options: Any) -> Tensor:
                with around_passes():
                    return super().training_step(*arguments, **options)

            def log(self, logs: dict[str, float], *_: object) -> None:
                if "loss" in logs:
                    after_step(torch.tensor([logs["loss"], logs["grad_norm"]]))

        lengths = torch.randint(scaled(512), scaled(1024), (BATCH * steps,)).tolist()
        texts = [torch.randint(self.model.config.vocab_size, (length,)) for length in lengths]
        with tempfile.TemporaryDirectory() as folder:
            arguments = TrainingArguments(
                folder,
                per_device_train_batch_size=BATCH,
                max_steps=steps,
                bf16=True,
                use_cpu=DRY_RUN,
                logging_steps=1,
                save_strategy="no",
                report_to=[],
                disable_tqdm=True,
                **self.options,
            )
            Reporting(self.model, arguments, data_collator=collate, train_dataset=texts).train()


def trainer() -> Workload:
    from peft import LoraConfig, get_peft_model

    adapters = LoraConfig(r=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return TrainerJob(get_peft_model(qwen3_model(), adapters))
