// Runs stages of tasks on the calling thread and on borrowed ones.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace jmoe {

// `run(i)` for each i below `tasks`, in any order and on any thread.
struct Stage {
  int64_t tasks;
  std::function<void(int64_t)> run;
};

struct Team {
  int64_t threads;  // The caller's included
  // Starts a function on another thread, perhaps much later.
  std::function<void(std::function<void()>)> schedule;

  // Finishes each stage before the next begins, and rethrows what a task throws.
  //
  // It waits only for tasks that have begun. So it finishes even if no other thread is free.
  void Run(const std::vector<Stage>& stages) const;
};

}  // namespace jmoe
