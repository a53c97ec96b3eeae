// The devices, their memory and their streams. All work is done when a call returns, so streams do nothing.
#pragma once
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "waits.h"

namespace stand_in {
using namespace c10;

inline thread_local DeviceIndex current_device = 0;

inline int device_count() {
  static int count = atoi(getenv("STAND_IN_GPUS"));
  return count;
}

inline Device with_index(Device device) { return device.has_index() ? device : Device(kCUDA, current_device); }

struct DeviceGuard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return {kCUDA, current_device}; }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = with_index(device).index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, with_index(device)); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }

  void record(void** event, const Stream&, DeviceIndex, EventFlag) const override {
    delete static_cast<Clock::time_point*>(*event);
    *event = new Clock::time_point(device_time());
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Clock::time_point*>(event); }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    auto elapsed = *static_cast<Clock::time_point*>(end) - *static_cast<Clock::time_point*>(start);
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }

  void synchronizeStream(const Stream&) const override { wait_for_device(); }
  void synchronizeEvent(void*) const override { wait_for_device(); }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device(); }
};
C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);

inline DataPtr labelled(DataPtr memory, Device device) {
  memory.unsafe_set_device(device);
  return memory;
}

inline DataPtr allocate_on(Device device, size_t nbytes) { return labelled(GetCPUAllocator()->allocate(nbytes), device); }

static struct DeviceAllocator final : Allocator {
  DataPtr allocate(size_t nbytes) override { return allocate_on({kCUDA, current_device}, nbytes); }
  void copy_data(void* to, const void* from, size_t nbytes) const override { memcpy(to, from, nbytes); }
} device_allocator;
REGISTER_ALLOCATOR(kCUDA, &device_allocator)

// The same memory, said to be on `device`. It keeps the original alive.
inline Storage alias(const Storage& storage, Device device) {
  auto release = [](void* original) { delete static_cast<Storage*>(original); };
  DataPtr memory(const_cast<void*>(storage.data()), new Storage(storage), release, device);
  Allocator* allocator = device.is_cpu() ? GetCPUAllocator() : &device_allocator;
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(memory), allocator, /*resizable=*/true);
}

inline at::Tensor tensor_over(Storage storage, const at::Tensor& like) {
  auto key = storage.device().is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA;
  auto tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

}  // namespace stand_in
