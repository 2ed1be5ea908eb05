// Device and pinned memory, both on the host's heap, and copies between them.
#include <cstdlib>
#include <cstring>
#include <map>

#include "driver.h"

using namespace standin;

namespace {

class Heap {
    std::map<const char *, size_t> sizes;

public:
    CUresult allocate(void **result, size_t bytes) {
        if (!has_context()) return CUDA_ERROR_INVALID_CONTEXT;
        if (any_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        if (!bytes) return CUDA_ERROR_INVALID_VALUE;
        size_t most = size_t(number_from_environment("STANDIN_MOST_MEGABYTES", 4096)) << 20;
        // The spare bytes keep an overrun from landing in the next allocation.
        if (bytes > most || posix_memalign(result, 256, bytes + 256)) return CUDA_ERROR_OUT_OF_MEMORY;
        memset(*result, 0xff, bytes);  // NaN
        sizes[static_cast<char *>(*result)] = bytes;
        counters.allocations++;
        return sticky_error;
    }

    CUresult release(void *address) {
        finish_all_streams();
        if (!sizes.erase(static_cast<char *>(address))) return CUDA_ERROR_INVALID_VALUE;
        free(address);
        return CUDA_SUCCESS;
    }

    bool holds(const void *address, size_t bytes) const {
        auto after = sizes.upper_bound(static_cast<const char *>(address));
        if (after == sizes.begin()) return false;
        auto [begin, size] = *--after;
        return Range{begin, begin + size}.holds(address, bytes);
    }
};

Heap device, pinned;

void *pointer(CUdeviceptr address) { return reinterpret_cast<void *>(address); }

CUresult copy(const Heap &target_heap, void *target, const Heap &source_heap, const void *source,
              size_t bytes, CUstream stream) {
    if (!target_heap.holds(target, bytes) || !source_heap.holds(source, bytes))
        return CUDA_ERROR_INVALID_VALUE;
    return enqueue(stream, [=] { memcpy(target, source, bytes); });
}

}  // namespace

bool standin::is_device_memory(const void *address, size_t bytes) {
    return device.holds(address, bytes);
}

API cuMemAlloc(CUdeviceptr *result, size_t bytes) {
    return device.allocate(reinterpret_cast<void **>(result), bytes);
}
API cuMemFree(CUdeviceptr address) { return device.release(pointer(address)); }
API cuMemHostAlloc(void **result, size_t bytes, unsigned) { return pinned.allocate(result, bytes); }
API cuMemFreeHost(void *address) { return pinned.release(address); }

API cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t bytes, CUstream stream) {
    return copy(device, pointer(target), pinned, source, bytes, stream);
}
API cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t bytes, CUstream stream) {
    return copy(pinned, target, device, pointer(source), bytes, stream);
}
API cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
    return copy(device, pointer(target), device, pointer(source), bytes, stream);
}

API cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t bytes, CUstream stream) {
    if (!device.holds(pointer(target), bytes)) return CUDA_ERROR_INVALID_VALUE;
    return enqueue(stream, [=] { memset(pointer(target), value, bytes); });
}
