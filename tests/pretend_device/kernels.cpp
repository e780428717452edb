// Runs each of torch's CUDA operators with the CPU's kernel, on the same memory.
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <map>
#include <regex>
#include <torch/library.h>

extern "C" void pretend_assert();
extern "C" int pretend_error();
using at::Tensor;
using c10::IValue;

namespace {
enum Flags { IN_FLOAT = 1, WAITS = 2, RANDOM = 4, ASSERTS = 8 };
const at::Device CUDA(at::kCUDA, 0);

Tensor on_host(const Tensor& t, c10::Storage& storage) {  // a CPU tensor on the same memory
  if (!storage)
    storage = c10::Storage({}, t.storage().nbytes(), at::DataPtr(t.storage().mutable_data(), at::kCPU),
                           c10::GetCPUAllocator(), true);
  auto made = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), t.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  return made;
}
Tensor on_host(const Tensor& t) { c10::Storage storage; return on_host(t, storage); }

Tensor on_device(const Tensor& t, at::ScalarType dtype) {
  auto dense = t.is_non_overlapping_and_dense() ? t : t.contiguous();
  auto made = at::empty({t.numel()}, t.options().dtype(dtype).device(CUDA));
  made.unsafeGetTensorImpl()->set_sizes_and_strides(dense.sizes(), dense.strides());
  on_host(made).copy_(dense);
  return made;
}

template <class F> IValue mapped(const IValue& value, F f) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(f(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const auto& item : value.toListRef()) list.push_back(mapped(item, f));
  return list;
}

struct Drawing {  // the CPU's generator stands in for the device's, which advances
  at::Generator host = at::globalContext().defaultGenerator(at::kCPU);
  Tensor state = host.get_state();
  explicit Drawing(at::Generator device) {
    host.set_current_seed((device.current_seed() * 1000003 + device.get_offset() + 1) * 0x9E3779B97F4A7C15 >> 32);
    device.set_offset(device.get_offset() + 4);
  }
  ~Drawing() { host.set_state(state); }
};

struct OnCpu : c10::OperatorKernel {
  int flags;
  explicit OnCpu(int flags) : flags(flags) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    C10_CUDA_CHECK(cudaError_t(pretend_error()));
    const auto& schema = op.schema();
    c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset | c10::python_ks);
    size_t first = stack->size() - schema.arguments().size();
    if (schema.name() == "aten::copy_") {  // between host and device, torch's own code does it
      Tensor to = (*stack)[first].toTensor(), from = (*stack)[first + 1].toTensor();
      if (to.is_cpu() || from.is_cpu()) {
        at::native::copy_(to, from, (*stack)[first + 2].toBool());
        return stack->resize(first + 1);
      }
    }
    std::map<void*, c10::Storage> storages;
    std::map<void*, std::pair<Tensor, Tensor>> pairs;  // on the device, and on the host
    std::optional<at::ScalarType> half;
    auto generator = at::globalContext().defaultGenerator(CUDA);
    bool waits = flags & WAITS, widened = false;
    for (size_t i = 0; i < schema.arguments().size(); i++) {
      IValue& value = (*stack)[first + i];
      const auto& argument = schema.arguments()[i];
      bool written = argument.alias_info() && argument.alias_info()->isWrite();
      bool indices = value.isList() && argument.name() == "indices";
      if (value.isGenerator()) {
        generator = value.toGenerator(), value = IValue();
        TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      }
      if (value.isDevice()) value = at::Device(at::kCPU);
      if (argument.name() == "half_to_float" && value.toBool())
        value = false, (*stack)[first] = (*stack)[first].toTensor().to(at::kFloat);
      if (argument.name() == "input_dtype" && value.toScalarType() != (*stack)[first].toTensor().scalar_type())
        half = value.toScalarType(), value = (*stack)[first].toTensor().scalar_type();
      value = mapped(value, [&](const Tensor& t) {
        waits |= indices && (t.is_cpu() || t.scalar_type() == at::kBool);
        if (!t.is_cuda()) {
          TORCH_CHECK(indices || (!t.dim() && !written), "Expected all tensors to be on the same device, but ",
                      schema.name(), " got ", argument.name(), " on ", t.device());
          return t;
        }
        auto& pair = pairs[t.unsafeGetTensorImpl()];
        if (!pair.first.defined()) pair = {t, on_host(t, storages[t.storage().unsafeGetStorageImpl()])};
        if (!(flags & IN_FLOAT) || !at::isReducedFloatingType(t.scalar_type())) {
          widened |= (flags & IN_FLOAT) && t.is_floating_point();
          return pair.second;
        }
        half = t.scalar_type();
        return pair.second.to(at::kFloat);
      });
    }
    TORCH_CHECK(!(half && widened), schema.name(), " needs all its tensors in one dtype");
    try {
      std::optional<Drawing> drawing;
      if (flags & RANDOM) drawing.emplace(generator);
      op.callBoxed(stack);
    } catch (const std::exception& error) {
      static const std::regex asserted("out of (range|bounds)|between 0 and 1|offsets\\[|probability tensor");
      if (!(flags & ASSERTS) || !std::regex_search(error.what(), asserted)) throw;
      fprintf(stderr, "pretend_device: a device-side assert in %s\n", schema.name().c_str());
      pretend_assert();
      C10_CUDA_CHECK(cudaErrorAssert);
    }
    if (waits) c10::cuda::stream_synchronize(nullptr);
    for (auto& [_, pair] : pairs) {  // an `out` may have been resized
      auto& [device, host] = pair;
      if (host.sizes() != device.sizes() || (host.numel() && host.const_data_ptr() != device.const_data_ptr()))
        on_host(device.resize_(host.sizes())).copy_(host.clone());
    }
    for (size_t i = first; i < stack->size(); i++)
      (*stack)[i] = mapped((*stack)[i], [&](const Tensor& t) {
        for (auto& [_, pair] : pairs) if (pair.second.is_same(t)) return pair.first;
        return on_device(t, half && t.is_floating_point() ? *half : t.scalar_type());
      });
  }
};
}

extern "C" void send_to_cpu(const char* space, const char* name, int flags) {
  auto* library = new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<OnCpu>(flags)));
}
