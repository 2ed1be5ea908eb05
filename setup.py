"""Builds the C kernels for each instruction set and precision. The rest is in pyproject.toml."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# Not -ffast-math: the kernels must see NaN, and it would change the whole process's rounding.
FLAGS = [
    "-std=c11",
    "-O3",
    "-g0",
    "-fopenmp",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-wrapv",
    "-fvisibility=hidden",
]
AVX512 = [
    *(f"-mavx512{part}" for part in ("f", "dq", "bw", "vl")),
    "-mfma",
    "-mprefer-vector-width=512",
]
BUILDS: dict[str, list[str]] = {"generic": []}
if platform.machine() == "x86_64":
    BUILDS |= {
        "avx2": ["-mavx2", "-mfma"],
        "avx512": AVX512,
        "bfloat16_widened": [*AVX512, "-DBFLOAT16"],
        "bfloat16_paired": [*AVX512, "-DBFLOAT16", "-DPAIRED", "-mavx512bf16"],
    }


class BuildKernels(build_ext):
    """Makes the builds at once, with their object files apart, as all have the same sources."""

    def build_extensions(self) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            list(threads.map(self._build_apart, self.extensions))

    def _build_apart(self, extension: Extension) -> None:
        builder = copy(self)
        builder.build_temp = str(Path(self.build_temp, extension.name))
        with self._filter_build_errors(extension):
            builder.build_extension(extension)


setup(
    packages=[*find_packages(include=["hpcdl*"]), "hpcdl.kernels", "hpcdl.jobs"],
    package_dir={"hpcdl": "hpcdl", "hpcdl.kernels": "kernels", "hpcdl.jobs": "jobs"},
    include_package_data=False,
    package_data={
        "hpcdl": ["py.typed"],
        "hpcdl.recipes": ["*.toml"],
        "hpcdl.study": ["templates/*"],
        "hpcdl.kernels": ["shared.h", "cpu/*", "cuda/*"],
        "hpcdl.jobs": ["*.def", "*.pbs", "*.sh", "*.sbatch", "*.template"],
    },
    ext_modules=[
        Extension(
            f"hpcdl.native.backends._kernels_{name}",
            sources=["kernels/cpu/all.c"],
            depends=["kernels/shared.h", *map(str, Path("kernels/cpu").glob("*.[ch]"))],
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-fopenmp"],
            libraries=["m"],
            optional=True,  # without a compiler the NumPy back end serves
        )
        for name, flags in BUILDS.items()
    ],
    cmdclass={"build_ext": BuildKernels},
)
