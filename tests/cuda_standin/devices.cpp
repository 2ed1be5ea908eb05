// Devices and their primary contexts. The node has STANDIN_DEVICES, of which CUDA_VISIBLE_DEVICES
// may hide some.
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <vector>

#include "driver.h"

using namespace standin;

struct CUctx_st {
    CUdevice device;
};

Counters standin::counters;
CUresult standin::sticky_error;
static thread_local std::vector<CUcontext> context_stack;

bool standin::has_context() { return !context_stack.empty(); }

int standin::number_from_environment(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? atoi(text) : otherwise;
}

static std::vector<CUdevice> visible_devices() {
    int count = number_from_environment("STANDIN_DEVICES", 1);
    std::vector<CUdevice> visible;
    if (const char *list = getenv("CUDA_VISIBLE_DEVICES")) {
        std::istringstream items(list);
        for (int device; items >> device && 0 <= device && device < count; items.ignore())
            visible.push_back(device);
    } else {
        for (int device = 0; device < count; device++) visible.push_back(device);
    }
    return visible;
}

extern "C" Counters *standin_counters() { return &counters; }

API cuInit(unsigned) { return visible_devices().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }

API cuDriverGetVersion(int *version) {
    *version = number_from_environment("STANDIN_DRIVER", CUDA_VERSION);
    return CUDA_SUCCESS;
}

API cuGetErrorString(CUresult error, const char **text) {
    switch (error) {
        case CUDA_ERROR_NO_DEVICE: *text = "no CUDA-capable device is detected"; break;
        case CUDA_ERROR_OUT_OF_MEMORY: *text = "out of memory"; break;
        case CUDA_ERROR_ILLEGAL_ADDRESS: *text = "an illegal memory access was encountered"; break;
        default: *text = "refused by the stand-in";
    }
    return CUDA_SUCCESS;
}

API cuDeviceGetCount(int *count) {
    *count = visible_devices().size();
    return CUDA_SUCCESS;
}

API cuDeviceGet(CUdevice *device, int ordinal) {
    auto visible = visible_devices();
    if (ordinal < 0 || size_t(ordinal) >= visible.size()) return CUDA_ERROR_INVALID_DEVICE;
    *device = visible[ordinal];
    return CUDA_SUCCESS;
}

API cuDeviceGetName(char *name, int size, CUdevice) {
    snprintf(name, size, "stand-in");
    return CUDA_SUCCESS;
}

API cuDeviceGetPCIBusId(char *id, int size, CUdevice device) {
    snprintf(id, size, "0000:%02d:00.0", device);
    return CUDA_SUCCESS;
}

API cuDeviceComputeCapability(int *major, int *minor, CUdevice) {
    int capability = number_from_environment("STANDIN_CAPABILITY", 90);
    *major = capability / 10;
    *minor = capability % 10;
    return CUDA_SUCCESS;
}

// Adds the caller's MPI rank to the file STANDIN_CONTEXT_LOG, if that is set.
API cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    if (const char *path = getenv("STANDIN_CONTEXT_LOG")) {
        FILE *log = fopen(path, "a");
        fprintf(log, "%d\n", number_from_environment("PMI_RANK", -1));
        fclose(log);
    }
    *context = new CUctx_st{device};
    return CUDA_SUCCESS;
}

API cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }

API cuCtxPushCurrent(CUcontext context) {
    context_stack.push_back(context);
    return CUDA_SUCCESS;
}

API cuCtxPopCurrent(CUcontext *context) {
    if (!has_context()) return CUDA_ERROR_INVALID_CONTEXT;
    *context = context_stack.back();
    context_stack.pop_back();
    return CUDA_SUCCESS;
}

// PyCUDA's destructor calls this even for a primary context, and expects it to pop.
API cuCtxDetach(CUcontext context) {
    if (has_context() && context_stack.back() == context) context_stack.pop_back();
    return CUDA_SUCCESS;
}
