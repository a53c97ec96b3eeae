// One kernel for every operator: refuse what a GPU refuses, and run the CPU's kernel on the same memory.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "device.h"
#include "generators.h"

namespace stand_in {
using at::Tensor;
using torch::jit::Stack;

inline bool among(const std::string& name, std::initializer_list<const char*> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

inline IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), change));
  return list;
}

inline bool is_mask(const Tensor& x) { return x.scalar_type() == kBool || x.scalar_type() == kByte; }

// One call of an operator, whose arguments are on top of the stack.
class Launch {
 public:
  Launch(const OperatorHandle& op, Stack& stack)
      : op(op), schema(op.schema()), name(schema.name()), stack(stack), first(stack.size() - schema.arguments().size()) {}

  void run() {
    check_context();
    check_arguments();
    count_waits();
    move_arguments_to_host();
    run_on_host();
    adopt_resized_arguments();
    move_results_to_device();
  }

 private:
  const OperatorHandle& op;
  const FunctionSchema& schema;
  const std::string& name;
  Stack& stack;
  size_t first;
  std::optional<Device> device;
  std::optional<at::Generator> generator;
  std::vector<std::pair<Tensor, Tensor>> aliases;  // each argument on the device, and its alias on the host
  bool copies = name == "aten::copy_";
  bool indexes = among(name, {"aten::index", "aten::_index_put_impl_"});

  IValue& argument(size_t i) { return stack[first + i]; }

  void check_arguments() {
    std::string stray;
    for (size_t i = 0; i < schema.arguments().size(); i++) {
      const auto& formal = schema.arguments()[i];
      auto& value = argument(i);
      if (value.isDevice() && value.toDevice().is_cuda()) device = with_index(value.toDevice());
      if (value.isGenerator()) generator = value.toGenerator();
      map_tensors(value, [&](const Tensor& x) {
        if (x.is_cuda() && !device) device = x.device();
        bool at_home = x.is_cuda() ? x.device() == *device : may_be_on_host(formal, x);
        if (!at_home && !copies) stray = formal.name() + " is on " + x.device().str();
        bool multiplies = among(name, {"aten::mm", "aten::addmm", "aten::bmm", "aten::addmv", "aten::dot"});
        TORCH_CHECK(!multiplies || !isIntegralType(x.scalar_type(), true), name, " is not implemented on CUDA for ", x.dtype());
        return x;
      });
    }
    device = device.value_or(Device(kCUDA, current_device));
    TORCH_CHECK(device->index() < device_count(), "CUDA error: invalid device ordinal");
    TORCH_CHECK(stray.empty(), "Expected all tensors to be on the same device, but in ", name, " ", stray, " and others are on ", *device);
    TORCH_CHECK(!generator || generator->device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  }

  bool may_be_on_host(const Argument& formal, const Tensor& x) {
    bool written = formal.alias_info() && formal.alias_info()->isWrite();
    bool scalar = x.dim() == 0 && !written && !among(name, {"aten::equal", "aten::cat"});
    return scalar || (indexes && formal.name() == "indices");
  }

  void count_waits() {
    if (copies) {
      bool blocking = !argument(2).toBool() && argument(0).toTensor().numel();
      if (blocking && argument(0).toTensor().is_cpu()) wait_for_device();
      if (blocking && argument(1).toTensor().is_cpu()) {
        uploads++;
        drain_device();
      }
    } else if (result_depends_on_values()) {
      wait_for_device();
    }
  }

  // The host needs the values, for a number or for the result's shape.
  bool result_depends_on_values() {
    if (name == "aten::repeat_interleave") return argument(1).isNone();  // unless it is told the output's size
    if (!indexes) return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
    int masks = 0, indices = 0;
    map_tensors(argument(1), [&](const Tensor& x) {
      indices++;
      masks += x.is_cuda() && is_mask(x);
      return x;
    });
    // torch turns `x[mask] = number` into masked_fill_.
    bool fills = name != "aten::index" && indices == 1 && argument(2).toTensor().is_cpu() && !argument(3).toBool();
    return masks && !fills;
  }

  void move_arguments_to_host() {
    std::unordered_map<StorageImpl*, Storage> storages;  // so that kernels still see which arguments overlap
    for (size_t i = 0; i < schema.arguments().size(); i++) {
      auto& value = argument(i);
      if (value.isDevice() && value.toDevice().is_cuda()) value = Device(kCPU);
      if (value.isGenerator()) value = IValue();
      value = map_tensors(value, [&](const Tensor& x) {
        if (!x.is_cuda()) return x;
        for (auto& [on_device, on_host] : aliases)
          if (on_device.is_same(x)) return on_host;
        auto& storage = storages[x.storage().unsafeGetStorageImpl()];
        if (!storage) storage = alias(x.storage(), kCPU);
        return aliases.emplace_back(x, tensor_over(storage, x)).second;
      });
    }
  }

  void run_on_host() {
    at::AutoDispatchBelowADInplaceOrView below;
    std::optional<DrawingFrom> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator.value_or(default_generator(device->index())));
    auto indices = index_argument();
    Stack untouched = indices ? stack : Stack();
    try {
      op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
    } catch (const Error& error) {
      if (!indices || !is_about_an_index(error.msg())) throw;
      // A GPU finds this out in the kernel, after the call has returned a result of the right shape.
      stack = untouched;
      argument(*indices) = map_tensors(argument(*indices), [](const Tensor& x) { return is_mask(x) ? x : at::zeros_like(x); });
      op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
      assertion_failed = true;
    }
  }

  std::optional<size_t> index_argument() {
    for (size_t i = 0; i < schema.arguments().size(); i++)
      if (among(schema.arguments()[i].name(), {"index", "indices", "target"})) return i;
    return std::nullopt;
  }

  static bool is_about_an_index(const std::string& message) {
    auto has = [&](const char* words) { return message.find(words) != std::string::npos; };
    return (has("out of range") || has("out of bounds") || has("out of DATA bounds")) && !has("Dimension out of range");
  }

  void adopt_resized_arguments() {  // as `out=` may be
    for (auto& [on_device, on_host] : aliases) {
      if (on_host.storage().data() != on_device.storage().data()) {
        auto memory = on_host.storage().set_data_ptr(DataPtr(nullptr, kCPU));
        on_device.storage().set_data_ptr_noswap(labelled(std::move(memory), on_device.device()));
        on_device.storage().set_nbytes(on_host.storage().nbytes());
      }
      if (on_host.sizes() != on_device.sizes() || on_host.strides() != on_device.strides())
        on_device.unsafeGetTensorImpl()->set_sizes_and_strides(on_host.sizes(), on_host.strides(), on_host.storage_offset());
    }
  }

  void move_results_to_device() {
    for (size_t i = first; i < stack.size(); i++)
      stack[i] = map_tensors(stack[i], [&](const Tensor& x) {
        for (auto& [on_device, on_host] : aliases)
          if (on_host.is_same(x)) return on_device;
        if (copies || !x.has_storage()) return x;  // a sparse result stays on the host
        for (auto& [on_device, on_host] : aliases)
          if (on_host.is_alias_of(x)) return tensor_over(on_device.storage(), x);
        return tensor_over(alias(x.storage(), *device), x);
      });
  }
};

inline void kernel(const OperatorHandle& op, Stack* stack) {
  const auto& returns = op.schema().returns();
  bool is_view = returns.size() == 1 && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  if (is_view || among(op.schema().name(), {"aten::set_", "aten::resize_", "aten::is_set_to"}))
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);  // these touch no values
  else
    Launch(op, *stack).run();
}

// Give CUDA every kernel that the CPU has.
inline void install_kernels() {
  struct Silence : WarningHandler {
    void process(const Warning&) override {}
  } silence;
  WarningUtils::WarningHandlerGuard quietly(&silence);
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (auto& name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findOp(name);
    if (!op || !op->hasSchema() || name.getNamespace() != "aten") continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) || name.name == "aten::copy_")
      library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&kernel>());
  }
}

}  // namespace stand_in
