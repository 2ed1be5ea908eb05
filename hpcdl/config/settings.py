"""Every config key, with its type, range and default. Its comment goes into docs/config.md."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1)]
CountOrZero = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
PositiveOrZero = Annotated[float, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "float32", "bfloat16"]

Masks = Annotated[int, Meta(ge=0, le=1000)]


class Settings(Struct, frozen=True):
    """One table of a config."""


class TrainSettings(Settings, frozen=True):
    epochs: Count = 5  # passes over the data, by all workers together
    steps: Count | None = None  # optimiser steps, as DDP counts them, in place of `epochs`
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0  # of first weights, order and augmentation
    device: Device = "auto"  # "auto" takes a GPU if there is one
    threads: CountOrZero = 0  # per worker; 0 follows the cores that the rank has
    tf32: bool = False  # training on an A100 or later may round products' inputs to 10 bits
    repeatable: bool = False  # ranks take turns and PyTorch is deterministic: a seed repeats
    tensorboard: bool = False  # also write RUN/tensorboard; needs the extra of that name
    trace: bool = False  # write a timeline of all ranks, as --trace does
    precision: Precision = "float32"  # "auto", as in the recipes, is bfloat16 where there is that
    # Layers to leave as they are: their positions, or a PyTorch model's names, as "encoder.*".
    freeze: tuple[CountOrZero | str, ...] = ()

    @property
    def budget(self) -> int:
        """In steps or in epochs."""
        return self.steps or self.epochs


class DataSettings(Settings, frozen=True):
    # By the training set's statistics, each sequence's own, or those of its quietest stretch.
    normalise: Literal["auto", "feature", "channel", "global", "recording", "quiet", "none"] = (
        "auto"
    )
    clip: PositiveOrZero = 0.0  # on the normalised inputs; 0 is off
    skip_short: bool = False  # leave out utterances that have too few frames for their text
    allow_leaks: bool = False  # score even on copies and subjects that were trained on


class BatchSettings(Settings, frozen=True):
    size: Count = 128  # samples, utterances or lanes, on each worker
    # "auto" follows the dataset, and "stream" walks recordings in order as one sequence.
    batcher: Literal["auto", "samples", "recordings", "stream", "utterances"] = "auto"
    length: Count = 20  # steps in a window of a recording or stream
    segment: Count = 8  # windows that a lane follows a recording for, before its state is reset
    accumulate: Annotated[int, Meta(ge=1, le=4096)] = 1  # batches whose gradients make one step
    total: Count | None = None  # samples in a step over all workers, whatever their number

    @property
    def per_step(self) -> int:
        """The batches of the plan that make one optimiser step."""
        return self.total // self.size if self.total else self.accumulate


class AugmentSettings(Settings, frozen=True):
    shift: CountOrZero = 0  # images: up to so many pixels each way
    flip: bool = False  # images: left to right
    cutout: CountOrZero = 0  # images: the side of a square to blank out, in pixels
    skip: CountOrZero = 0  # recordings: leave out up to so many leading steps each epoch
    time_shift: Fraction = 0.0  # recordings: move the signal by up to this share of a step
    time_masks: Masks = 0  # utterances: how many stretches of frames to zero
    time_mask_width: Count = 10  # frames, at most
    frequency_masks: Masks = 0  # utterances: how many bands to zero
    frequency_mask_width: Count = 6  # bands, at most


class ModelSettings(Settings, frozen=True):
    name: str | None = None  # of a registered PyTorch model, in place of `layers`
    options: dict[str, Any] | None = None  # keyword arguments of the function that makes it


class LossSettings(Settings, frozen=True):
    # "cross_entropy", "binary", "mse", "mae", "huber", "ctc" or your own. Unset, it suits the data.
    name: str | None = None
    options: dict[str, Any] | None = None  # of a registered loss, or the `delta` of "huber"
    # By class name or position, and for training only. Classes that are left out weigh 1.
    class_weights: dict[str, PositiveOrZero] | Literal["balanced"] | None = None
    label_smoothing: Fraction = 0.0  # the share of each label that is spread over all classes


class DecodeSettings(Settings, frozen=True):
    beam: Annotated[int, Meta(ge=1, le=1024)] = 1  # CTC: 1 is greedy, and more is a beam search


class OptimizerSettings(Settings, frozen=True):
    # The arithmetic is PyTorch's. "muon" takes hidden matrices and filters, and AdamW the rest.
    name: Literal["sgd", "adam", "adamw", "muon"] = "sgd"
    lr: Positive = 0.05  # the peak rate
    lr_per_target: PositiveOrZero = 0.0  # SGD's rate in a regression, at most; 0 is no limit
    momentum: Fraction = 0.9  # SGD and Muon only
    nesterov: bool = False  # SGD only; Muon's momentum always is
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)  # of Adam and AdamW
    epsilon: Positive = 1e-8  # of Adam and AdamW
    weight_decay: PositiveOrZero = 0.0  # on all parameters
    clip_norm: PositiveOrZero = 0.0  # of all gradients together; 0 is off
    clip_delta: PositiveOrZero = 0.0  # of each sample's gradient at each layer's output; 0 is off


class ScheduleSettings(Settings, frozen=True):
    kind: Literal["constant", "step", "cosine", "linear"] = "cosine"  # after the warm-up
    warmup: Fraction = 0.05  # the share of the run over which the rate rises
    steps: tuple[Fraction, ...] = (0.5, 0.75)  # where in the run "step" applies `factor`
    factor: Positive = 0.1  # by which "step" multiplies the rate
    tuned_for: CountOrZero = 0  # workers; with more, the rate and warm-up grow. 0 is never


class EasgdSettings(Settings, frozen=True):
    # "auto" takes "gradients", as DDP, unless another is known to train this model as well.
    mode: Literal["auto", "gradients", "rounds", "async", "sync", "hierarchical"] = "auto"
    # Steps between exchanges. "auto" follows the workers, the run and the link.
    tau: Count | Literal["auto"] = "auto"
    alpha: Annotated[float, Meta(gt=0, le=1)] | None = None  # async: 0.5; sync: 0.9 / workers
    base: Annotated[int, Meta(ge=2, le=2**20)] = 4  # the tree's fan-out
    overlap: bool | None = None  # of exchanges with training; unset, once workers are seen to wait
    wire: Literal["auto", "float32", "int8", "int4"] = "auto"  # "auto" compresses on a slow link
    # Of the centre's optimiser. In the elastic modes, either key puts one in place of the elastic.
    outer_lr: Positive | None = None
    outer_momentum: Fraction | None = None  # unset, both suit the mode and the workers
    # Hierarchical: each worker's exchanges with its leader, at least, for one with the server.
    local_exchanges: Annotated[int, Meta(ge=1, le=1000)] = 1


class ValidationSettings(Settings, frozen=True):
    fraction: Fraction = 0.0  # of the training data, held out when there is no --valid
    # Exchanges between scores of the centre, or steps if train.steps is set. 0 is once an epoch.
    every: CountOrZero = 0
    every_steps: CountOrZero = 0  # steps between scores, in place of `every`
    tester: bool = False  # the last rank scores and does not train
    metric: str | None = None  # chooses the best model, as "auroc" or "mae:price"
    mode: Literal["min", "max"] | None = None  # which is better, of a metric of your own
    patience: CountOrZero = 0  # stop after so many scores in a row with no gain; 0 never stops


class CheckpointSettings(Settings, frozen=True):
    every_seconds: Positive = 300.0  # between checkpoints
    keep: Count | Literal["all"] = 2  # how many of the newest stay
    deadline_seconds: PositiveOrZero = 0.0  # stop so long after the command began; 0 is never
    margin_seconds: PositiveOrZero = 60.0  # stop so long before a Slurm job's end


class FaultSettings(Settings, frozen=True):
    silent_seconds: Positive = 300.0  # that a rank may take over one lease, or go unheard
    disk_seconds: Positive = 300.0  # that a run's last writes are tried for, if they fail


class SlurmSettings(Settings, frozen=True):
    """For `hpcdl submit`, whose flags come first."""

    account: str | None = None  # to charge
    partition: str | None = None  # to queue in
    gpus_per_node: str | CountOrZero = 0  # a count, or a type and a count as in "a100:4"
    cores_per_worker: Count = 1  # to ask Slurm for
    setup: tuple[str, ...] = ()  # shell lines to run first, such as "module load cuda"
    sbatch: tuple[str, ...] = ()  # more options, such as "--qos=long"


class Config(Settings, frozen=True):
    train: TrainSettings = TrainSettings()
    data: DataSettings = DataSettings()
    batch: BatchSettings = BatchSettings()
    augment: AugmentSettings = AugmentSettings()
    loss: LossSettings = LossSettings()
    decode: DecodeSettings = DecodeSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    easgd: EasgdSettings = EasgdSettings()
    validation: ValidationSettings = ValidationSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    faults: FaultSettings = FaultSettings()
    slurm: SlurmSettings = SlurmSettings()
    model: ModelSettings = ModelSettings()
    layers: tuple[dict[str, Any], ...] = ()
