// Where the host would wait for a GPU, and so where it would learn that a kernel has failed.
#pragma once
#include <c10/util/Exception.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace stand_in {

inline std::atomic<long> waits = 0;
inline std::atomic<long> uploads = 0;
inline std::atomic<int> sync_debug_mode = 0;  // as in torch.cuda: 1 warns, 2 raises

// A failed assertion in a kernel ruins the process's context for good. The launch itself succeeds.
inline std::atomic<bool> assertion_failed = false;
inline std::atomic<bool> failure_seen = false;

// Values are there at once, but a device can be made to run behind the host, for events and waits to see.
using Clock = std::chrono::steady_clock;
inline std::atomic<Clock::time_point> busy_until = Clock::time_point();

inline Clock::time_point device_time() { return std::max(Clock::now(), busy_until.load()); }

inline void check_context() { TORCH_CHECK(!failure_seen, "CUDA error: device-side assert triggered"); }

inline void drain_device() {
  std::this_thread::sleep_until(busy_until.load());
  if (assertion_failed) failure_seen = true;
  check_context();
}

inline void wait_for_device() {
  waits++;
  drain_device();
  TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
}

}  // namespace stand_in
