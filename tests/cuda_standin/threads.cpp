// Runs a grid: one block at a time, each thread a fiber that stops at barriers and shuffles.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "driver.h"

namespace standin {
namespace {

constexpr unsigned MOST_THREADS = 1024, WARP = 32;
constexpr size_t STACK_BYTES = (32 << 10) + 320;  // a power of 2 would thrash one cache set

enum class State { runnable, at_barrier, at_shuffle, finished };

struct Thread {
    jmp_buf resume;  // swapcontext would make a system call at every switch
    bool has_stack;
    State state;
    int barrier_line, partner_lanes;
    float offered, received;
};

Thread threads[MOST_THREADS];
char stacks[MOST_THREADS][STACK_BYTES];
jmp_buf scheduler;
const Kernel *kernel;
const char *arguments;
unsigned current, block, blocks;

void suspend(State state) {
    threads[current].state = state;
    if (!_setjmp(threads[current].resume)) _longjmp(scheduler, 1);
}

void thread_main() {
    for (;;) {
        kernel->call(arguments);
        suspend(State::finished);
    }
}

__attribute__((noinline)) void resume(unsigned index) {
    current = index;
    if (_setjmp(scheduler)) return;
    if (threads[current].has_stack) _longjmp(threads[current].resume, 1);
    threads[current].has_stack = true;
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {stacks[current], 0, STACK_BYTES};
    makecontext(&start, thread_main, 0);
    setcontext(&start);
}

void report(const char *what) {
    fprintf(stderr, "stand-in: %s in %s, block %u, thread %u\n", what, kernel->name, block, current);
    sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
}

// Runs a warp until each of its threads is at a barrier or has finished.
void run_warp(unsigned first) {
    for (;;) {
        unsigned shuffling = 0;
        for (unsigned t = first; t < first + WARP && !sticky_error; t++) {
            if (threads[t].state == State::runnable) resume(t);
            shuffling += threads[t].state == State::at_shuffle;
        }
        if (!shuffling || sticky_error) return;
        if (shuffling < WARP) return report("a shuffle that part of the warp missed");
        for (unsigned t = first; t < first + WARP; t++) {
            threads[t].received = threads[t ^ threads[t].partner_lanes].offered;
            threads[t].state = State::runnable;
        }
    }
}

void run_block(unsigned size) {
    begin_block();
    for (unsigned t = 0; t < size; t++) threads[t].state = State::runnable;
    for (;; pass_barrier()) {
        for (unsigned first = 0; first < size; first += WARP) run_warp(first);
        auto waits = [](const Thread &thread) { return thread.state == State::at_barrier; };
        if (sticky_error || std::none_of(threads, threads + size, waits)) return;
        for (unsigned t = 0; t < size; t++) {
            if (!waits(threads[t]) || threads[t].barrier_line != threads[0].barrier_line)
                return report("a barrier that part of the block missed");
            threads[t].state = State::runnable;
        }
    }
}

}  // namespace

Index thread_index() { return {current}; }
Index block_index() { return {block}; }
Index grid_size() { return {blocks}; }

void barrier(int line) {
    threads[current].barrier_line = line;
    suspend(State::at_barrier);
}

float shuffle_xor(float value, int lanes) {
    threads[current].offered = value;
    threads[current].partner_lanes = lanes;
    suspend(State::at_shuffle);
    return threads[current].received;
}

bool is_thread_local(const void *address) {
    return Range{stacks[current], stacks[current] + STACK_BYTES}.holds(address, 1);
}

void fault(const char *what) {
    report(what);
    _longjmp(scheduler, 1);
}

void run_grid(const Kernel &launched, unsigned grid, unsigned size, const char *packed) {
    kernel = &launched;
    arguments = packed;
    blocks = grid;
    begin_launch(launched.shared_memory);
    for (block = 0; block < blocks && !sticky_error; block++) run_block(size);
}

}  // namespace standin
