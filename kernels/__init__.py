"""Kernel sources, installed as hpcdl.kernels."""
