#include "team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jmoe {
namespace {

// Subnormal floats count as zero while this lives. That is XLA's rule on a CPU, it is much faster,
// and a task's bits must not depend on which thread takes it.
class FlushSubnormals {
 public:
  FlushSubnormals() : before_(Get()) { Set(before_ | kFlush); }
  ~FlushSubnormals() { Set(before_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // FTZ and DAZ in MXCSR
  static uint64_t Get() { return _mm_getcsr(); }
  static void Set(uint64_t mode) { _mm_setcsr(mode); }
#else
  static constexpr uint64_t kFlush = 1 << 24;  // FZ in FPCR
  static uint64_t Get() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
  uint64_t before_;
};

// Whether `condition` came true within about the time that it takes to wake a sleeping thread.
template <class Condition>
bool SpinUntil(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
#if defined(__x86_64__)
    _mm_pause();
#endif
  }
  return true;
}

// The tasks of all stages, numbered end to end. A thread that starts late finds none left, and
// so never touches `stages`, which may be gone by then.
class Queue {
 public:
  explicit Queue(const std::vector<Stage>& stages) : stages_(stages) {
    for (const Stage& stage : stages) total_ += stage.tasks;
  }

  void Work() {
    const FlushSubnormals flush;
    size_t stage = 0;
    int64_t earlier = 0;  // The tasks of the stages before `stage`
    for (int64_t task = next_++; task < total_; task = next_++) {
      while (task >= earlier + stages_[stage].tasks) earlier += stages_[stage++].tasks;
      WaitUntilDone(earlier);
      try {
        if (!failed_) stages_[stage].run(task - earlier);
      } catch (...) {
        if (!failed_.exchange(true)) error_ = std::current_exception();
      }
      ++done_;
    }
  }

  void Finish() {
    WaitUntilDone(total_);
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void WaitUntilDone(int64_t tasks) const {
    const auto is_done = [&] { return done_ >= tasks; };
    if (SpinUntil(is_done)) return;
    while (!is_done()) std::this_thread::yield();  // The awaited task may be waiting for this core.
  }

  const std::vector<Stage>& stages_;
  int64_t total_ = 0;
  std::atomic<int64_t> next_ = 0;
  std::atomic<int64_t> done_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

}  // namespace

void Team::Run(const std::vector<Stage>& stages) const {
  const auto queue = std::make_shared<Queue>(stages);
  int64_t most_tasks = 0;
  for (const Stage& stage : stages) most_tasks = std::max(most_tasks, stage.tasks);
  for (int64_t helper = 1; helper < std::min(threads, most_tasks); ++helper) {
    schedule([queue] { queue->Work(); });
  }
  queue->Work();
  queue->Finish();
}

}  // namespace jmoe
