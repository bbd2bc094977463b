// Threads for work that blocks.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace gemmd::client {

// Thread-safe. Threads start when they are needed, so an unused pool costs nothing.
class ThreadPool {
 public:
  explicit ThreadPool(int max_threads) : max_threads_(max_threads) {}
  // Runs the tasks that are still waiting.
  ~ThreadPool();

  // `task` must not throw.
  void Post(std::function<void()> task);

  // Runs step(0) to step(count - 1) in parallel and waits for them. Concurrent loops take turns,
  // step by step, and the caller takes steps too, so it never waits for another loop's. If a step
  // throws, no more are started and the exception is rethrown.
  void ForEach(int64_t count, const std::function<void(int64_t)>& step);

 private:
  struct Loop;

  void Help(const std::shared_ptr<Loop>& loop);
  void Work();

  const int max_threads_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> threads_;
  size_t idle_ = 0;
  bool stopping_ = false;
};

}  // namespace gemmd::client
