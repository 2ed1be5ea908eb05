// What the stand-in's parts, and the kernels built for it, call in each other.
#pragma once
#include <cstddef>

namespace standin {

struct Index {
    unsigned x;  // hpcdl launches lines of blocks and of threads
};

struct Range {
    const char *begin, *end;
    bool holds(const void *address, size_t bytes) const {
        auto first = static_cast<const char *>(address);
        return begin <= first && first + bytes <= end;
    }
};

struct Kernel {
    const char *name;
    size_t (*call)(const char *packed_arguments);
    Range shared_memory;
};

// threads.cpp
Index thread_index();
Index block_index();
Index grid_size();
void barrier(int line);
float shuffle_xor(float value, int lanes);
void run_grid(const Kernel &kernel, unsigned blocks, unsigned threads, const char *arguments);
bool is_thread_local(const void *address);
[[noreturn]] void fault(const char *what);  // from a kernel's thread, which it ends

// checker.cpp
void begin_launch(Range shared_memory);
void begin_block();
void pass_barrier();

// memory.cpp
bool is_device_memory(const void *address, size_t bytes);

}  // namespace standin
