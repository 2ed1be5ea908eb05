"""A test-only CUDA driver, cuBLAS and cuDNN, on which the real PyCUDA runs with no GPU.

The product loads its real cubin. The driver checks that it is whole, then runs a g++ build of the
same .cu files, one fiber per thread. It is stricter than a GPU:

- Work is done only when the host waits for it, so a missing wait gives stale values.
- Every load and store is checked for bounds, alignment, races and uninitialised shared memory.
- Asynchronous copies must use pinned memory, and nothing may wait or allocate during a capture.
- The libraries are built against NVIDIA's headers, and refuse what their manuals rule out.

It tells nothing of a GPU's speed or rounding.
"""
