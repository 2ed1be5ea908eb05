"""GPUs that are split into instances (MIG)."""

import os

VISIBLE = "CUDA_VISIBLE_DEVICES"


def take_mig_instance(index_on_node: int) -> None:
    """Selects this rank's instance. Call it before CUDA starts.

    CUDA shows a process only the first visible instance, so all ranks would otherwise share it.
    """
    instances = os.environ.get(VISIBLE, "").split(",")
    if all(each.startswith("MIG-") for each in instances):
        os.environ[VISIBLE] = instances[index_on_node % len(instances)]


def mig_instance() -> str:
    """Returns this process's instance, or "". A card's instances all have one bus address."""
    return visible if (visible := os.environ.get(VISIBLE, "")).startswith("MIG-") else ""
