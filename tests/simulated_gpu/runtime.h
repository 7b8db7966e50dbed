// What the simulated runtime offers to the simulated kernels.
#pragma once
#include <cuda_runtime_api.h>

#include <functional>

struct Counts {
    long launches, syncs, replays, kernels, graphs;
};

extern "C" {
extern Counts simulated_counts;
bool simulated_is_capturing(cudaStream_t stream);
// Runs a kernel now, or adds it to the graph that the stream is capturing.
void simulated_launch(cudaStream_t stream, const std::function<void()>& kernel);
}
