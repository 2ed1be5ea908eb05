"""GPUs that are split into instances (MIG)."""

import os

VISIBLE = "CUDA_VISIBLE_DEVICES"


def take_mig_instance(index_on_node: int) -> None:
    """Before CUDA starts. It shows a process only the first instance, which all would share."""
    instances = os.environ.get(VISIBLE, "").split(",")
    if all(each.startswith("MIG-") for each in instances):
        os.environ[VISIBLE] = instances[index_on_node % len(instances)]


def mig_instance() -> str:
    """This process's, if it has one. Those of one card have the same bus address."""
    return visible if (visible := os.environ.get(VISIBLE, "")).startswith("MIG-") else ""
