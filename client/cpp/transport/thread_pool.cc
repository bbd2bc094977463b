#include "client/cpp/transport/thread_pool.h"

#include <algorithm>
#include <exception>
#include <utility>

namespace gemmd::client {

// It may outlive its ForEach, but has no steps left by then.
struct ThreadPool::Loop {
  Loop(const std::function<void(int64_t)>& step, int64_t count) : step(step), count(count) {}

  // Returns whether there was a step to take.
  bool TakeStep() {
    std::unique_lock lock(mutex);
    if (next == count) return false;
    const int64_t index = next++;
    ++running;
    lock.unlock();
    try {
      step(index);
      lock.lock();
    } catch (...) {
      lock.lock();
      if (!failure) failure = std::current_exception();
      next = count;
    }
    if (--running == 0) idle.notify_one();
    return true;
  }

  const std::function<void(int64_t)>& step;
  const int64_t count;
  int64_t next = 0;
  int running = 0;
  std::exception_ptr failure;
  std::mutex mutex;
  std::condition_variable idle;
};

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::Post(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  if (tasks_.size() > idle_ && std::ssize(threads_) < max_threads_ && !stopping_) {
    threads_.emplace_back([this] { Work(); });
  }
  wake_.notify_one();
}

void ThreadPool::ForEach(int64_t count, const std::function<void(int64_t)>& step) {
  if (count == 1) return step(0);
  const auto loop = std::make_shared<Loop>(step, count);
  for (int64_t i = 1; i < std::min<int64_t>(count, max_threads_); ++i) Help(loop);
  while (loop->TakeStep()) continue;
  std::unique_lock lock(loop->mutex);
  loop->idle.wait(lock, [&] { return loop->running == 0; });
  if (loop->failure) std::rethrow_exception(std::exchange(loop->failure, nullptr));
}

void ThreadPool::Help(const std::shared_ptr<Loop>& loop) {
  Post([this, loop] {
    if (loop->TakeStep()) Help(loop);
  });
}

void ThreadPool::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    ++idle_;
    wake_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    --idle_;
    if (tasks_.empty()) return;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exchange(task, nullptr)();  // What it captured is released without the lock.
    lock.lock();
  }
}

}  // namespace gemmd::client
