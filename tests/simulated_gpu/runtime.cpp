// The CUDA runtime for two GPUs whose memory is the host's. Work is done at once, so streams and events do nothing.
// A graph is the list of its launches, on the addresses that they had.
#include "runtime.h"

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace {

struct Graph {
    std::vector<std::function<void()>> nodes;

    void run() const {
        for (const auto& node : nodes) node();
    }
};

struct Capture {
    Graph* graph;
    unsigned long long id;
    bool is_spoiled = false;
};

struct LaunchConfiguration {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
};

constexpr size_t MEMORY = 80ul << 30;

std::mutex mutex;  // for `captures`
std::map<cudaStream_t, Capture> captures;
std::atomic<uintptr_t> last_handle = 0x1000;
const void* set_condition_kernel = nullptr;
thread_local int device = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local LaunchConfiguration configuration;

template <class Handle> cudaError_t create(Handle* handle) {
    *handle = Handle(last_handle += 16);
    return cudaSuccess;
}

template <class T, class Value> cudaError_t answer(T* place, Value value) {
    if (place) *place = T(value);
    return cudaSuccess;
}

Capture* capture_of(cudaStream_t stream) {
    std::lock_guard lock(mutex);
    auto found = captures.find(stream);
    return found == captures.end() ? nullptr : &found->second;
}

cudaError_t begin_capture(cudaStream_t stream, Graph* graph) {
    std::lock_guard lock(mutex);
    captures[stream] = {graph, last_handle += 16};
    return cudaSuccess;
}

// As on a GPU, to wait for a stream that is being captured fails, and spoils the capture.
cudaError_t wait(Capture* capture) {
    ++simulated_counts.syncs;
    if (!capture) return cudaSuccess;
    capture->is_spoiled = true;
    return last_error = cudaErrorStreamCaptureUnsupported;
}

// Of torch's own kernels only the one that steers a conditional node runs. Any other must not pass in silence.
cudaError_t launch_native(const void* kernel, void** arguments, cudaStream_t stream) {
    if (kernel != set_condition_kernel) return last_error = cudaErrorNotSupported;
    bool *condition = *static_cast<bool**>(arguments[0]), *value = *static_cast<bool**>(arguments[1]);
    simulated_launch(stream, [=] { *condition = *value; });
    return cudaSuccess;
}

}  // namespace

extern "C" {

Counts simulated_counts;

bool simulated_is_capturing(cudaStream_t stream) { return capture_of(stream); }

void simulated_launch(cudaStream_t stream, const std::function<void()>& kernel) {
    auto counted = [kernel] { ++simulated_counts.kernels, kernel(); };
    if (Capture* capture = capture_of(stream)) return capture->graph->nodes.push_back(counted);
    ++simulated_counts.launches;
    counted();
}

void simulated_launch_callback(cudaStream_t stream, void (*kernel)()) { simulated_launch(stream, kernel); }

// Devices

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 2); }
cudaError_t cudaGetDevice(int* current) { return answer(current, device); }
cudaError_t cudaSetDevice(int chosen) { return answer(&device, chosen); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return answer(value, 1); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
    *properties = {};
    strcpy(properties->name, "Simulated H100");
    properties->major = 9;
    properties->multiProcessorCount = 132;
    properties->warpSize = 32;
    properties->totalGlobalMem = MEMORY;
    properties->memoryBusWidth = 5120;
    properties->l2CacheSize = 50 << 20;
    properties->maxThreadsPerBlock = 1024;
    properties->maxThreadsPerMultiProcessor = 2048;
    properties->regsPerMultiprocessor = properties->regsPerBlock = 65536;
    properties->sharedMemPerBlock = 49152;
    properties->sharedMemPerBlockOptin = 232448;
    properties->sharedMemPerMultiprocessor = 233472;
    for (int axis = 0; axis < 3; ++axis) {
        properties->maxGridSize[axis] = axis ? 65535 : INT32_MAX;
        properties->maxThreadsDim[axis] = axis < 2 ? 1024 : 64;
    }
    return cudaSuccess;
}

// This library also answers to the driver's name, libcuda.so.1.
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) { return answer(flags, 0), answer(active, 1); }
int cuCtxGetCurrent(void** context) { return answer(context, &last_handle); }

// Memory

cudaError_t cudaMalloc(void** memory, size_t bytes) {
    *memory = aligned_alloc(512, (bytes + 511) / 512 * 512);
    memset(*memory, 0xff, bytes);  // What is read before it is written is NaN, or -1.
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) { return answer(memory, malloc(bytes)); }
cudaError_t cudaFree(void* memory) { return free(memory), cudaSuccess; }
cudaError_t cudaFreeHost(void* memory) { return free(memory), cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* available, size_t* total) { return answer(available, MEMORY), answer(total, MEMORY); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void*) { return *found = {}, cudaSuccess; }

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    simulated_launch(stream, [=] { memmove(target, source, bytes); });
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
    simulated_launch(stream, [=] { memset(target, value, bytes); });
    return cudaSuccess;
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return answer(least, 0), answer(most, -5); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return create(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }
cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait(capture_of(stream)); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t, cudaStream_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return answer(milliseconds, 1); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait(nullptr); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }

cudaError_t cudaDeviceSynchronize() {
    std::lock_guard lock(mutex);
    return wait(captures.empty() ? nullptr : &captures.begin()->second);
}

// Kernels that nvcc compiled

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, int, uint3*, uint3*, dim3*, dim3*, int*) {
    if (strstr(name, "set_conditional_handle_kernel")) set_condition_kernel = kernel;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    configuration = {grid, block, shared, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
    *grid = configuration.grid, *block = configuration.block, *shared = configuration.shared;
    return answer(stream, configuration.stream);
}

cudaError_t __cudaGetKernel(cudaKernel_t* handle, const void* kernel) { return answer(handle, kernel); }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
    return launch_native(kernel, arguments, stream);
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
    return launch_native(kernel, arguments, stream);
}

// Capture

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) { return begin_capture(stream, new Graph); }

cudaError_t cudaStreamBeginCaptureToGraph(cudaStream_t stream, cudaGraph_t graph, const cudaGraphNode_t*,
                                          const cudaGraphEdgeData*, size_t, cudaStreamCaptureMode) {
    return begin_capture(stream, reinterpret_cast<Graph*>(graph));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    std::lock_guard lock(mutex);
    auto ended = captures.extract(stream);
    if (!ended) return last_error = cudaErrorIllegalState;
    if (ended.mapped().is_spoiled) return answer(graph, nullptr), last_error = cudaErrorStreamCaptureInvalidated;
    return answer(graph, ended.mapped().graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    return answer(status, capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
    if (Capture* capture = capture_of(stream)) answer(id, capture->id), answer(graph, capture->graph);
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t, cudaGraphNode_t*, const cudaGraphEdgeData*, size_t, unsigned) {
    return cudaSuccess;
}

// Graphs

cudaError_t cudaGraphConditionalHandleCreate(cudaGraphConditionalHandle* handle, cudaGraph_t, unsigned, unsigned) {
    return answer(handle, new bool(false));
}

cudaError_t cudaGraphAddNode(cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t*, const cudaGraphEdgeData*,
                             size_t, cudaGraphNodeParams* parameters) {
    if (parameters->type != cudaGraphNodeTypeConditional) return last_error = cudaErrorNotSupported;
    std::shared_ptr<bool> condition(reinterpret_cast<bool*>(parameters->conditional.handle));
    auto body = std::make_shared<Graph>();
    auto body_handle = std::make_shared<cudaGraph_t>(reinterpret_cast<cudaGraph_t>(body.get()));
    bool repeats = parameters->conditional.type == cudaGraphCondTypeWhile;
    parameters->conditional.phGraph_out = body_handle.get();
    reinterpret_cast<Graph*>(graph)->nodes.push_back([condition, body, body_handle, repeats] {
        for (bool may_run = true; may_run && *condition; may_run = repeats) body->run();
    });
    return create(node);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    return answer(count, reinterpret_cast<Graph*>(graph)->nodes.size());
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
    ++simulated_counts.graphs;
    return answer(executable, new Graph(*reinterpret_cast<Graph*>(graph)));
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    if (capture_of(stream)) return last_error = cudaErrorStreamCaptureUnsupported;
    ++simulated_counts.replays;
    reinterpret_cast<Graph*>(executable)->run();
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete reinterpret_cast<Graph*>(graph), cudaSuccess; }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    --simulated_counts.graphs;
    return delete reinterpret_cast<Graph*>(executable), cudaSuccess;
}

}  // extern "C"
