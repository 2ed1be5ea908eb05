// Modules and launches. The folder STANDIN_KERNELS holds the g++ builds of the kernels.
#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "driver.h"

using namespace standin;

struct CUmod_st {
    std::string cubin;
    void *library;
};

struct CUfunc_st : Kernel {};

API cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned options, CUjit_option *keys,
                       void **values) {
    for (unsigned i = 0; i < options; i++)
        if (keys[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
            keys[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            values[i] = nullptr;  // the logs are empty
    if (!has_context()) return CUDA_ERROR_INVALID_CONTEXT;
    auto elf = static_cast<const Elf64_Ehdr *>(image);
    if (memcmp(image, ELFMAG, SELFMAG) || elf->e_machine != EM_CUDA) return CUDA_ERROR_INVALID_IMAGE;
    std::string cubin(static_cast<const char *>(image), elf->e_shoff), folder = getenv("STANDIN_KERNELS");
    bool is_bfloat16 = cubin.find(".text.narrow") == std::string::npos;  // only the other build has it
    void *library = dlopen((folder + (is_bfloat16 ? "/bfloat16.so" : "/float32.so")).c_str(), RTLD_NOW);
    if (!library) {
        fprintf(stderr, "stand-in: %s\n", dlerror());
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    }
    *module = new CUmod_st{cubin, library};
    return CUDA_SUCCESS;
}

API cuModuleUnload(CUmodule module) {
    finish_all_streams();
    delete module;
    return CUDA_SUCCESS;
}

API cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    void *call = dlsym(module->library, (std::string("standin_call_") + name).c_str());
    if (!call || module->cubin.find(std::string(".text.") + name + '\0') == std::string::npos)
        return CUDA_ERROR_NOT_FOUND;
    auto shared = reinterpret_cast<Range (*)()>(dlsym(module->library, "standin_shared_memory"));
    *function = new CUfunc_st{{strdup(name), reinterpret_cast<decltype(Kernel::call)>(call), shared()}};
    return CUDA_SUCCESS;
}

// Long deprecated, but PyCUDA calls it before every launch.
API cuFuncSetBlockShape(CUfunction, int, int, int) { return CUDA_SUCCESS; }

// With STANDIN_FAULT_AT set, that launch fails as a bad address would.
API cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned block_y, unsigned block_z, unsigned dynamic_shared,
                   CUstream stream, void **, void **extra) {
    if (grid_y * grid_z * block_y * block_z != 1 || dynamic_shared || threads % 32 || !extra ||
        extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE)
        return CUDA_ERROR_NOT_SUPPORTED;
    std::string arguments(static_cast<char *>(extra[1]), *static_cast<size_t *>(extra[3]));
    if (!blocks || !threads || threads > 1024 || arguments.size() != function->call(nullptr))
        return CUDA_ERROR_INVALID_VALUE;
    if (++counters.kernel_launches == number_from_environment("STANDIN_FAULT_AT", 0))
        return enqueue(stream, [] { sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS; });
    return enqueue(stream, [=] { run_grid(*function, blocks, threads, arguments.data()); });
}
