"""Lets the C kernels' bfloat16 builds run on AVX-512 processors that lack the instruction."""

import subprocess

from hpcdl.native.backends.cpu import CpuBackend, bfloat16_build
from hpcdl.native.backends.libraries import load
from hpcdl.native.backends.signatures import source_folder
from tests.cuda_standin.build import cached, sources

# Code for a rank to run first.
PRETEND = (
    "from hpcdl.native import backends; backends.bfloat16_build = lambda: 'bfloat16_widened'\n"
)

# vdpbf16ps, as Intel's manual defines it.
INSTRUCTION = """
#include <immintrin.h>
#define ODD(x) ((__m512)((__v16su)(x) & 0xffff0000))
#define EVEN(x) ((__m512)((__v16su)(x) << 16))
#define _mm512_dpbf16_ps(sums, a, b) ((sums) + ODD(a) * ODD(b) + EVEN(a) * EVEN(b))
"""


def paired_backend():
    if bfloat16_build():
        return CpuBackend("avx512", "bfloat16_paired")

    def make(folder):
        (folder / "instruction.h").write_text(INSTRUCTION)
        flags = ["-O1", "-fopenmp", "-march=skylake-avx512", "-DBFLOAT16", "-DPAIRED", "-w"]
        files = ["-include", folder / "instruction.h", source_folder("cpu") / "all.c"]
        command = ["gcc", "-shared", "-fPIC", *flags, *files, "-lm", "-o", folder / "paired.so"]
        subprocess.run(command, check=True)

    folder = cached(
        "paired", [INSTRUCTION, *sources(source_folder("cpu"), "*.[ch]", "../*.h")], make
    )
    ops = CpuBackend("avx512", "bfloat16_widened")
    ops._builds[1] = load(str(folder / "paired.so"), is_bfloat16=True)
    return ops
