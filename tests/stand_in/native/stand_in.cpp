// The one file that is compiled, since torch's headers take most of the time. Python calls these functions.
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "device.h"
#include "generators.h"
#include "kernels.h"
#include "waits.h"

using namespace stand_in;

extern "C" {
void stand_in_install_kernels() { install_kernels(); }
int stand_in_current_device() { return current_device; }
void stand_in_set_device(int index) { current_device = index; }
long stand_in_waits() { return waits; }
long stand_in_uploads() { return uploads; }
void stand_in_keep_busy(int milliseconds) { busy_until = device_time() + std::chrono::milliseconds(milliseconds); }
void stand_in_set_sync_debug_mode(int mode) { sync_debug_mode = mode; }

void stand_in_set_default_generator(int index, c10::GeneratorImpl* generator) {
  default_generator(index) = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

void stand_in_resize_storage(c10::StorageImpl* storage, size_t nbytes) {
  auto resized = allocate_on(storage->device(), nbytes);
  if (storage->data() && nbytes) memcpy(resized.get(), storage->data(), std::min(nbytes, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(resized));
  storage->set_nbytes(nbytes);
}
}

TORCH_LIBRARY(stand_in, library) {
  library.def("no_work", [] { return c10::intrusive_ptr<c10d::Work>(); });  // Python cannot make one
  library.def("on_host(Tensor x) -> Tensor");
  library.impl("on_host", c10::DispatchKey::CUDA, [](const at::Tensor& x) {
    return tensor_over(alias(x.storage(), c10::kCPU), x);
  });
  library.impl("on_host", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}
