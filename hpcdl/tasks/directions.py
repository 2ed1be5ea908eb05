"""Whether a metric is better when it is lower or higher."""

import re

from hpcdl.tasks.base import as_detail

# hpcdl's own metrics, and the few others whose meaning is settled. No part of a name counts.
LOWER = {"loss", "mse", "mae", "cer", "wer", "rmse", "mape", "nll", "error", "error_rate", "fid"}
LOWER |= {"perplexity", "ppl", "bpb", "bpc", "bpd", "cross_entropy", "log_loss"}
HIGHER = {"accuracy", "macro_f1", "kappa", "auroc", "average_precision", "dice", "iou", "r2"}
HIGHER |= {"acc", "f1", "precision", "recall", "auc", "miou", "psnr", "ssim", "bleu"}
_SPLIT = re.compile(r"^(val|valid|validation|eval|dev|test)[_/ ]")


def mode_of(metric: str, given: str | None = None) -> str | None:
    """Returns "min" or "max", or None if only the user can know."""
    name = _SPLIT.sub("", (as_detail(metric) or [metric])[0].lower())
    return given or ("min" if name in LOWER else "max" if name in HIGHER else None)
