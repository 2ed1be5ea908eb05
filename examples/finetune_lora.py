"""Fine-tunes a language model on a text with LoRA. Only the adapters travel between workers.

hpcdl run -n 3 finetune_lora.py TEXT RUN [STEPS [MODEL]]
hpcdl export RUN --format peft -o adapter
"""

import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, set_seed

from hpcdl.torch.transformers import Trainer

CONTEXT, BATCH, VALID = 64, 4, 32


def main(text: str, out: str, steps: str = "100", name: str = "distilbert/distilgpt2") -> None:
    set_seed(0)
    start = Path(text).read_text(errors="replace")[:1_000_000]
    tokens = AutoTokenizer.from_pretrained(name)(start, return_tensors="pt").input_ids[0]
    rows = [{"input_ids": row, "labels": row} for row in tokens.split(CONTEXT)[:-1]]
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(name), LoraConfig(task_type="CAUSAL_LM")
    )
    arguments = TrainingArguments(
        out,
        max_steps=int(steps),
        per_device_train_batch_size=BATCH,
        learning_rate=2e-3,
        warmup_steps=0.1,
        eval_strategy="steps",
        eval_steps=0.5,
        save_steps=0.5,
        load_best_model_at_end=True,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(model, arguments, train_dataset=rows[:-VALID], eval_dataset=rows[-VALID:])
    trainer.train()
    trainer.save_model(f"{out}/adapter")
    if trainer.is_world_process_zero():
        print("validation loss", trainer.state.best_metric)


if __name__ == "__main__":
    main(*sys.argv[1:])
