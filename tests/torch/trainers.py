"""Lightning and Transformers on tiny models. As a program it runs them on the ranks of one job.

Each rank leaves what it saw in FOLDER/RANK.pt.
"""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import lightning
import peft
import torch
import transformers
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.functional import cross_entropy, softplus
from torch.utils.data import DataLoader

import hpcdl
from hpcdl.mpi.launcher import current_launch
from hpcdl.torch.lightning import Elastic
from hpcdl.torch.transformers import Trainer
from tests.torch.in_groups import weights_of
from tests.torch.models import points

RANK = current_launch().rank
SHORT_LEASES = {"easgd.mode": "gradients", "easgd.tau": 2}


def stop_at(step, now, pid=None):
    if now == step:
        os.kill(pid or os.getpid(), signal.SIGUSR1)
        time.sleep(0.2)


class Classifier(lightning.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 3)
        self.seen, self.ends, self.each = [], [], lambda step: None

    def forward(self, x):
        return self.head(torch.dropout(self.body(x).tanh(), self.hparams.dropout, self.training))

    def training_step(self, batch, index):
        self.each(self.global_step)
        self.seen += [(self.current_epoch, each) for each in batch[2].tolist()]
        loss = cross_entropy(self(batch[0]), batch[1])
        self.log("rank", float(self.global_rank), sync_dist=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", cross_entropy(self(batch[0]), batch[1]))

    test_step = validation_step

    def on_train_epoch_end(self):
        self.ends.append((self.current_epoch, self.global_step))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(each for each in self.parameters() if each.requires_grad)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class ShardedClassifier(Classifier):
    def configure_model(self):
        if not isinstance(self.body, FSDPModule):
            fully_shard(self.body, mesh=hpcdl.torch.mesh())


class Gan(Classifier):
    def __init__(self, dropout=0.0):
        super().__init__(dropout)
        self.automatic_optimization, self.generator = False, nn.Linear(8, 8)

    def training_step(self, batch, index):
        self.each(self.global_step // 2)
        real, fake = batch[0], self.generator(batch[0].flip(1).sign())
        losses = (
            lambda: softplus(-self(fake)).mean(),
            lambda: softplus(self(fake.detach())).mean() + softplus(-self(real)).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad(), self.manual_backward(loss()), optimizer.step()
            self.untoggle_optimizer(optimizer)

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        critic = [*self.body.parameters(), *self.head.parameters()]
        optimizers = [
            torch.optim.Adam(each, 0.01) for each in (self.generator.parameters(), critic)
        ]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)]


def fit(out, kind=Classifier, size=8, stop=None, dropout=0.0, strategy=None, data=None, **options):
    """With the strategy "auto" it is Lightning's own result, for a batch of all workers' size."""
    torch.manual_seed(0)
    module = kind(dropout)
    module.each = stop or module.each
    usual = {"max_epochs": 4, "enable_progress_bar": False, "enable_model_summary": False}
    usual |= {"logger": CSVLogger(f"{out}-logs"), "log_every_n_steps": 1, "accelerator": "cpu"}
    usual |= {"plugins": LightningEnvironment()} if strategy == "auto" else {}  # or it asks MPI
    strategy = strategy or Elastic(out, SHORT_LEASES, quiet=True)
    trainer, error = lightning.Trainer(strategy=strategy, **usual | options), None
    try:
        loader = DataLoader(points(192) if data is None else data, size)
        trainer.fit(module, loader, DataLoader(points(40, 1), 20))
    except hpcdl.HpcdlError as problem:
        error = f"{problem.exit_status} {problem}"
    return trainer, {
        "model": weights_of(module),
        "is_main": trainer.is_global_zero,
        "steps": trainer.global_step,
        "best": getattr(trainer.checkpoint_callback, "best_model_path", None),
        "metrics": dict(trainer.callback_metrics),
        **{"seen": module.seen, "ends": module.ends, "error": error},
    }


def watchful():
    stopping = callbacks.EarlyStopping("val_loss", min_delta=9, patience=2)
    return {"callbacks": [stopping, callbacks.ModelCheckpoint(monitor="val_loss")]}


CLIPPED = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}


def sentences(count, seed=0):
    """Of unequal lengths, so that a mean over tokens differs from one over workers."""
    starts = torch.randint(32, (count, 1), generator=torch.Generator().manual_seed(seed))
    tokens = (starts + torch.arange(12)) % 32
    labels = tokens.where(torch.arange(12) < 3 + starts % 9, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def language_model(dropout=0.0, lora=True):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 12, "n_embd": 16, "n_layer": 1, "n_head": 2}
    sizes |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.3)
    model = transformers.GPT2LMHeadModel(config)
    adapter = peft.LoraConfig(r=2, fan_in_fan_out=True, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapter) if lora else model


class Each(transformers.TrainerCallback):
    def __init__(self, function):
        self.function = function

    def on_step_begin(self, args, state, control, **_):
        self.function(state.global_step)


def train(out, size=4, stop=None, dropout=0.0, kind=None, more=(), data=None, **options):
    """With `transformers.Trainer` as its `kind`, it is the library's own result."""
    usual = {"num_train_epochs": 3, "learning_rate": 0.02, "warmup_steps": 2, "use_cpu": True}
    usual |= {"gradient_accumulation_steps": 2, "train_sampling_strategy": "sequential"}
    usual |= {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_steps": 1}
    usual |= {"per_device_eval_batch_size": 4, "disable_tqdm": True, "max_grad_norm": 0.3}
    is_sharded, lora = options.pop("is_sharded", False), options.pop("lora", True)
    arguments = transformers.TrainingArguments(
        str(out), per_device_train_batch_size=size, **usual | options
    )
    model, error, output = language_model(dropout, lora), None, None
    for part in [*model.transformer.h, model] if is_sharded else ():
        fully_shard(part, mesh=hpcdl.torch.mesh())
    trainer = (kind or partial(Trainer, overrides=SHORT_LEASES, quiet=True))(
        model,
        arguments,
        train_dataset=sentences(96) if data is None else data,
        eval_dataset=sentences(18, 1),
        callbacks=[Each(stop or int), *more],
    )
    try:
        output = trainer.train()
        trainer.save_model(f"{out}-saved")
    except hpcdl.HpcdlError as problem:
        error = f"{problem.exit_status} {problem}"
    return trainer, {
        "model": weights_of(model),
        "is_main": trainer.is_world_process_zero(),
        "steps": output and output.global_step,
        "history": trainer.state.log_history,
        "error": error,
    }


def patient():
    more = [transformers.EarlyStoppingCallback(1, early_stopping_threshold=9)]
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    return {"more": more, **best, "greater_is_better": True}  # so that the first is the best


def main(folder):
    if not RANK:
        (folder / "server").write_text(str(os.getpid()))
    results = {"classifier": fit(folder / "classifier", **CLIPPED)[1]}
    stop = partial(stop_at, 8, pid=int((folder / "server").read_text()))
    results["gan"] = fit(folder / "gan", Gan)[1]
    trainer, results["early"] = fit(folder / "early", **watchful())
    results["tested"] = trainer.test(dataloaders=DataLoader(points(40, 1), 20), ckpt_path="best")
    results["again"] = fit(folder / "early", **watchful())[1]
    results["rounds"] = fit(
        folder / "rounds", strategy=Elastic(folder / "rounds", {"easgd.tau": 4})
    )[1]
    results["fit-stopped"] = fit(folder / "fit-stopped", stop=stop, **CLIPPED)[1]
    results["lora"] = train(folder / "lora")[1]
    results["patient"] = train(folder / "patient", **patient())[1]
    results["train-stopped"] = train(folder / "train-stopped", stop=stop)[1]
    torch.save(results, folder / f"{RANK}.pt")


def main_in_groups(folder):
    """Two groups of two, on half the batch of `main` for each device."""
    results = {"classifier": fit(folder / "classifier", size=4, **CLIPPED)[1]}
    results["sharded"] = fit(folder / "sharded", ShardedClassifier, 4)[1]
    trainer, results["early"] = fit(folder / "early", ShardedClassifier, 4, **watchful())
    results["tested"] = trainer.test(dataloaders=DataLoader(points(40, 1), 20), ckpt_path="best")
    results["lora"] = train(folder / "lora", 2)[1]
    results["gpt"] = train(folder / "gpt", 2, is_sharded=True, lora=False)[1]
    results["patient"] = train(folder / "patient", 2, is_sharded=True, **patient())[1]
    torch.save(results, folder / f"{RANK}.pt")


if __name__ == "__main__":
    (main_in_groups if sys.argv[2:] else main)(Path(sys.argv[1]))
