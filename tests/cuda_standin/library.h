// What the stand-ins for cuBLAS and cuDNN share.
#pragma once
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "driver.h"

#define INLINE inline
#include "../../kernels/shared.h"

namespace standin {

struct Numbers {
    const void *values;
    bool is_bfloat16, is_tf32 = false;

    float operator[](long i) const {
        if (is_bfloat16) return from_bfloat16(static_cast<const unsigned short *>(values)[i]);
        int exponent;
        float x = static_cast<const float *>(values)[i], fraction = std::frexp(x, &exponent);
        return is_tf32 ? std::ldexp(std::round(fraction * 2048), exponent - 11) : x;
    }

    void set(long i, float x) const {
        if (is_bfloat16) ((unsigned short *)values)[i] = to_bfloat16(x);
        else ((float *)values)[i] = x;
    }

    bool holds(long count) const { return is_device_memory(values, count * (is_bfloat16 ? 2 : 4)); }
};

// STANDIN_WRONG and STANDIN_REFUSES each name a function that should misbehave.
inline bool is_named(const char *variable, const char *function) {
    return getenv(variable) && !strcmp(getenv(variable), function);
}

}  // namespace standin
