// Tells which build of the kernels this processor can run. Only the generic build is asked.
#include "common.h"

// 2 for AVX-512, 1 for AVX2, otherwise 0.
KERNEL int vector_level(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        return 2;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 1;
#endif
    return 0;
}
