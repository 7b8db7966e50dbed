// Runs a CPU kernel in a CUDA kernel's place, on the same memory. Mixed devices raise as they do on a GPU.
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "runtime.h"

namespace {

using at::Tensor, c10::DispatchKey, c10::DispatchKeySet, c10::IValue, c10::OperatorHandle, torch::jit::Stack;

const DispatchKeySet ABOVE_KERNELS =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks |
    DispatchKeySet({DispatchKey::PythonDispatcher, DispatchKey::FuncTorchDynamicLayerFrontMode,
                    DispatchKey::FuncTorchDynamicLayerBackMode});

// The same memory as a CPU tensor. It does not keep the memory alive, and nor does a CUDA graph.
Tensor on_host(const Tensor& tensor) {
    char* start = static_cast<char*>(tensor.storage().data_ptr().get()) + tensor.storage_offset() * tensor.itemsize();
    Tensor host = at::from_blob(start, tensor.sizes(), tensor.strides(), at::TensorOptions(tensor.dtype()));
    host._set_conj(tensor.is_conj());
    host._set_neg(tensor.is_neg());
    return host;
}

bool is_number(const Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); }

template <class Function> IValue map_tensors(const IValue& value, Function function) {
    if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, function));
    return list;
}

// One call of an operator, with its arguments as the CPU's kernel takes them.
struct HostCall {
    OperatorHandle op;
    Stack arguments;
    std::optional<c10::Device> device;
    bool waits;  // whether the host would wait for the GPU

    HostCall(const OperatorHandle& op, const Stack& given) : op(op) {
        waits = op.hasTag(at::Tag::data_dependent_output) || (op.hasTag(at::Tag::dynamic_output_shape) && !named("::index"));
        for (size_t i = 0; i < given.size(); ++i) {
            if (given[i].isDevice()) {
                device = device.value_or(given[i].toDevice());
                arguments.push_back(c10::Device(c10::kCPU));
            } else {
                arguments.push_back(map_tensors(given[i], [&](const Tensor& tensor) { return admit(tensor, given, i); }));
            }
        }
        if (!device->has_index()) device->set_index(c10::cuda::current_device());
    }

    bool named(const char* part) const { return op.schema().name().find(part) != std::string::npos; }

    Tensor admit(const Tensor& tensor, const Stack& given, size_t position) {
        const auto& name = op.schema().name();
        const auto& formal = op.schema().arguments()[position];
        bool is_index = formal.name() == "indices" && given[position].isList(), is_copy = name == "aten::copy_";
        waits |= is_index && tensor.scalar_type() == at::kBool && !named("put");
        if (tensor.is_cuda()) {
            TORCH_CHECK(is_copy || !device || !device->has_index() || *device == tensor.device(),
                        "Expected all tensors to be on the same device, but found ", *device, " and ", tensor.device(),
                        " in ", name);
            device = tensor.device();
            bool will_be_resized = formal.is_out() && !tensor.numel();
            return will_be_resized ? at::empty_strided({0}, {1}, at::TensorOptions(tensor.dtype())) : on_host(tensor);
        }
        bool is_written = formal.alias_info() && formal.alias_info()->isWrite();
        bool takes_scalars = op.hasTag(at::Tag::pointwise) || named("fill") || named("index_put") || named("where") ||
                             named("floor_divide") || named("_foreach");
        bool is_scalar = !tensor.dim() && !is_written && takes_scalars;
        TORCH_CHECK(is_scalar || is_index || is_copy || named("_ctc_loss"),
                    "Expected all tensors to be on the same device, but got `", formal.name(), "` on cpu in ", name);
        bool is_non_blocking = is_copy && given[2].toBool();
        waits |= !is_scalar && !is_non_blocking;
        return is_scalar && !is_number(tensor) ? tensor.clone() : tensor;  // A launch takes a scalar by value.
    }

    // A draw depends on the GPU's seed and offset alone, and leaves the CPU's generator as it was.
    Stack run(Stack stack, bool advances_generator = true) const {
        if (!op.hasTag(at::Tag::nondeterministic_seeded)) return op.callBoxed(&stack), stack;
        at::Generator host = at::globalContext().defaultGenerator(c10::kCPU);
        at::Generator gpu = at::globalContext().defaultGenerator(*device);
        Tensor state = host.get_state();
        if (advances_generator) {
            host.set_current_seed(gpu.current_seed() * 1000003 + gpu.get_offset() + 1);
            gpu.set_offset(gpu.get_offset() + 4);
        }
        op.callBoxed(&stack);
        host.set_state(state);
        return stack;
    }

    // Nothing may change during a capture, so the results' types come from a run on other memory. Indices are zero
    // there, a condition holds and a matrix is the identity, which every operator accepts.
    Stack scratch_arguments() const {
        Stack scratch;
        for (const IValue& argument : arguments) {
            scratch.push_back(map_tensors(argument, [&](const Tensor& tensor) {
                if (is_number(tensor)) return tensor;
                Tensor blank = tensor.clone().zero_();
                if (named("_assert_async")) return blank.fill_(1);
                if (named("linalg") && blank.dim() > 1) blank.diagonal(0, -2, -1).fill_(1);
                return named("linalg") && blank.scalar_type() == at::kInt ? blank.fill_(1) : blank;  // pivots
            }));
        }
        return scratch;
    }

    // Runs the call, and puts each new result into the next of `homes`.
    void run_into(const std::vector<Tensor>& homes) const {
        c10::InferenceMode may_write_any_tensor;
        c10::impl::ExcludeDispatchKeyGuard guard(ABOVE_KERNELS);
        Stack results = run(arguments);
        auto home = homes.begin();
        for (size_t i = 0; i < results.size(); ++i) {
            if (op.schema().returns()[i].alias_info()) continue;
            map_tensors(results[i], [&](const Tensor& result) { return (home++)->copy_(result); });
        }
    }
};

size_t argument_aliased(const c10::FunctionSchema& schema, const c10::AliasInfo& alias) {
    size_t position = 0;
    while (!schema.arguments()[position].alias_info() || *schema.arguments()[position].alias_info() != alias) ++position;
    return position;
}

void kernel(const OperatorHandle& op, Stack* stack) {
    c10::impl::ExcludeDispatchKeyGuard guard(ABOVE_KERNELS);
    const auto& schema = op.schema();
    Stack given = torch::jit::pop(*stack, schema.arguments().size());
    HostCall call(op, given);
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream(call.device->index()).stream();
    if (call.waits) C10_CUDA_CHECK(cudaStreamSynchronize(stream));

    bool is_capturing = simulated_is_capturing(stream);
    Stack passed = is_capturing ? call.scratch_arguments() : call.arguments;
    Stack results = call.run(passed, !is_capturing);
    std::vector<Tensor> homes;
    for (size_t i = 0; i < results.size(); ++i) {
        if (const auto* alias = schema.returns()[i].alias_info()) {
            size_t written = argument_aliased(schema, *alias);
            if (given[written].isTensor() && given[written].toTensor().sizes() != passed[written].toTensor().sizes()) {
                const Tensor& value = passed[written].toTensor();
                call.arguments[written] = on_host(given[written].toTensor().resize_(value.sizes())).copy_(value);
            }
            stack->push_back(given[written]);
            continue;
        }
        stack->push_back(map_tensors(results[i], [&](const Tensor& result) {
            // cuDNN has no channels-last kernels for float64.
            bool is_contiguous = call.named("convolution") && result.scalar_type() == at::kDouble;
            auto options = result.options().device(*call.device);
            Tensor on_gpu = is_contiguous ? at::empty(result.sizes(), options)
                                          : at::empty_strided(result.sizes(), result.strides(), options);
            homes.push_back(on_host(on_gpu));
            if (!is_capturing) homes.back().copy_(result);
            return on_gpu;
        }));
    }
    if (is_capturing) {
        simulated_launch(stream, [call, homes] { call.run_into(homes); });
    } else if (schema.name() != "aten::_local_scalar_dense") {
        simulated_launch(stream, [] {});  // It has run, and is only counted.
    }
}

}  // namespace

extern "C" void simulated_replace(const char* name) {
    static auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
    struct Quiet : c10::WarningHandler {
        void process(const c10::Warning&) override {}
    } quiet;
    c10::WarningUtils::WarningHandlerGuard no_word_of_overriding(&quiet);
    library->impl(name, torch::CppFunction::makeFromBoxedFunction<&kernel>());
}
