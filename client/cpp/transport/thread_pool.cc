#include "client/cpp/transport/thread_pool.h"

#include <algorithm>
#include <exception>
#include <utility>

namespace gemmd::client {

struct ThreadPool::Loop {
  const std::function<void(int64_t)>& step;
  const int64_t count;
  int64_t chains;  // Tasks that each run a step and then post their successor.
  int64_t next = 0;
  std::exception_ptr failure;
  std::mutex mutex;
  std::condition_variable finished;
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
  const int64_t chains = std::min<int64_t>(count, max_threads_);
  Loop loop{step, count, chains};
  for (int64_t i = 0; i < chains; ++i) Post([this, &loop] { Continue(loop); });
  std::unique_lock lock(loop.mutex);
  loop.finished.wait(lock, [&] { return loop.chains == 0; });
  if (loop.failure) std::rethrow_exception(loop.failure);
}

void ThreadPool::Continue(Loop& loop) {
  std::unique_lock lock(loop.mutex);
  if (loop.next < loop.count && !loop.failure) {
    const int64_t index = loop.next++;
    lock.unlock();
    try {
      loop.step(index);
      lock.lock();
    } catch (...) {
      lock.lock();
      if (!loop.failure) loop.failure = std::current_exception();
    }
  }
  if (loop.next < loop.count && !loop.failure) {
    Post([this, &loop] { Continue(loop); });
  } else if (--loop.chains == 0) {
    loop.finished.notify_one();
  }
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
