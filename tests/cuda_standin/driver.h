// State shared by the files that implement the driver API.
#pragma once
#include <cuda.h>

#include <functional>

#include "standin.h"

#define API extern "C" CUresult

namespace standin {

// Tests read these through standin_counters().
struct Counters {
    long allocations, kernel_launches, graph_launches, waits;
};
extern Counters counters;

extern CUresult sticky_error;  // as on a GPU, every call fails after a fault

bool has_context();
bool any_capture();
CUresult enqueue(CUstream stream, std::function<void()> work);
void finish_all_streams();
int number_from_environment(const char *name, int otherwise);

}  // namespace standin
