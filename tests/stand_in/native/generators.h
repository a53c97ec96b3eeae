// A random generator for each device, and the hooks through which torch asks about CUDA.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include "device.h"

namespace stand_in {

struct DeviceGenerator final : GeneratorImpl {
  at::Generator engine = at::detail::createCPUGenerator();
  uint64_t latest_seed = 0;

  explicit DeviceGenerator(DeviceIndex index) : GeneratorImpl({kCUDA, index}, DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override {
    latest_seed = seed;
    engine.set_current_seed(seed ^ 0x5bd1e995);  // a GPU does not draw the CPU's numbers
  }
  uint64_t current_seed() const override { return latest_seed; }
  uint64_t seed() override {
    set_current_seed(engine.seed());
    return latest_seed;
  }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const TensorImpl& state) override { engine.unsafeGetGeneratorImpl()->set_state(state); }
  intrusive_ptr<TensorImpl> get_state() const override { return engine.unsafeGetGeneratorImpl()->get_state(); }
  DeviceGenerator* clone_impl() const override {
    auto copy = new DeviceGenerator(device().index());
    copy->engine = engine.clone();
    copy->latest_seed = latest_seed;
    return copy;
  }
};

inline at::Generator& default_generator(DeviceIndex index) {
  static auto* generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (int i = 0; i < device_count(); i++) all->push_back(at::make_generator<DeviceGenerator>(i));
    return all;
  }();
  return generators->at(index < 0 ? current_device : index);
}

// While it lives, the CPU's kernels draw from `generator`.
struct DrawingFrom {
  at::Generator generator;
  at::Generator host = at::detail::getDefaultCPUGenerator();
  at::Tensor host_state = host.get_state();

  explicit DrawingFrom(at::Generator chosen) : generator(chosen) { host.set_state(generator.get_state()); }
  ~DrawingFrom() {
    generator.set_state(host.get_state());
    host.set_state(host_state);
  }
};

}  // namespace stand_in

namespace at {
struct StandInHooks final : CUDAHooksInterface {
  StandInHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return stand_in::device_count(); }
  DeviceIndex getCurrentDevice() const override { return stand_in::current_device; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const Generator& getDefaultGenerator(DeviceIndex index) const override { return stand_in::default_generator(index); }
  Generator getNewGenerator(DeviceIndex index) const override {
    return make_generator<stand_in::DeviceGenerator>(index < 0 ? stand_in::current_device : index);
  }
};
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, StandInHooks)
}  // namespace at
