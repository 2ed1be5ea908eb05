// Checks each load and store of a kernel. g++ -fsanitize=thread emits calls to the __tsan
// functions, which are defined here instead of by its own run-time library.
#include <array>
#include <unordered_map>

#include "standin.h"

namespace standin {
namespace {

// A phase is the stretch of one block between two barriers. Phases are numbered as they begin.
long phase, block_began, launch_began;
Range shared_memory;

constexpr int SEVERAL = -1;

struct Access {
    long phase = 0;
    int thread = 0;
};

struct History {
    Access write, read;
};

// Histories are kept in pages, since a map with an entry for each address is several times
// slower. A page has those of 256 addresses that are 4 bytes apart, as the floats of an array are.
using Page = std::array<History, 256>;
std::unordered_map<size_t, Page> pages;

History &history_of(const void *address) {
    size_t number = size_t(address);
    return pages[number & ~size_t(255 << 2)][number >> 2 & 255];
}

// Only a barrier orders two threads, and nothing orders two blocks.
bool is_unordered(Access earlier, bool is_shared) {
    if (earlier.phase == phase) return earlier.thread != int(thread_index().x);
    return !is_shared && launch_began <= earlier.phase && earlier.phase < block_began;
}

void check(const void *address, size_t bytes, bool is_write) {
    if (!launch_began || is_thread_local(address)) return;
    bool is_shared = shared_memory.holds(address, bytes);
    if (!is_shared && !is_device_memory(address, bytes)) fault("an access out of bounds");
    if (bytes <= 16 && size_t(address) % bytes) fault("a misaligned access");

    History &history = history_of(address);
    if (is_unordered(history.write, is_shared) || (is_write && is_unordered(history.read, is_shared)))
        fault("a race");
    if (is_shared && !is_write && history.write.phase < block_began)
        fault("a read of uninitialised shared memory");

    Access now{phase, int(thread_index().x)};
    if (is_write) history.write = now;
    else if (!is_unordered(history.read, is_shared)) history.read = now;
    else if (history.read.phase == phase) history.read.thread = SEVERAL;
}

}  // namespace

void begin_launch(Range shared) {
    shared_memory = shared;
    launch_began = phase + 1;
    if (pages.size() > 1 << 13) pages.clear();
}

void begin_block() { block_began = ++phase; }
void pass_barrier() { ++phase; }

}  // namespace standin

extern "C" {
void __tsan_init() {}
#define HOOKS(bytes)                                                              \
    void __tsan_read##bytes(void *address) { standin::check(address, bytes, false); } \
    void __tsan_write##bytes(void *address) { standin::check(address, bytes, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void *address, size_t bytes) { standin::check(address, bytes, false); }
void __tsan_write_range(void *address, size_t bytes) { standin::check(address, bytes, true); }
}
