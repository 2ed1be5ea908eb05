"""Prints the variables that put a process on the stand-in driver."""

from tests.cuda_standin.build import driver_folder, kernel_library

print(f"LD_LIBRARY_PATH={driver_folder()} STANDIN_KERNELS={kernel_library()}")
