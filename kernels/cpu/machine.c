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

// 2 if it multiplies bfloat16 faster than float32, 1 if it only has the instruction, otherwise 0.
// On Intel's processors that instruction is slower than widening to float32 first.
KERNEL int bfloat16_level(void) {
#if defined __x86_64__ && (__GNUC__ >= 10 || __clang_major__ >= 9)
    if (vector_level() == 2 && __builtin_cpu_supports("avx512bf16"))
        return __builtin_cpu_is("intel") ? 1 : 2;
#endif
    return 0;
}
