#include "thread_pool.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

namespace mlx_commit {
namespace {

class Pool {
 public:
  void post(int count, const std::function<void(int)>& job) {
    {
      const std::lock_guard lock(mutex_);
      grow_to(count);
      for (int index = 1; index <= count && index <= threads_; ++index) {
        requests_.push_back([=] { job(index); });
      }
    }
    for (int i = 0; i < count; ++i) {
      posted_.notify_one();
    }
  }

 private:
  void grow_to(int count) {
    try {
      for (; threads_ < count; ++threads_) {
        std::thread([this] { serve(); }).detach();
      }
    } catch (const std::system_error&) {
      // Out of threads: those that did start take the work.
    }
  }

  void serve() {
    for (;;) {
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [this] { return !requests_.empty(); });
      const std::function<void()> request = std::move(requests_.front());
      requests_.pop_front();
      lock.unlock();
      request();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> requests_;
  int threads_ = 0;
};

}  // namespace

void ask_for_help(int count, const std::function<void(int)>& job) {
  // Never destroyed, since its threads run until the process ends.
  static Pool& pool = *new Pool;
  pool.post(count, job);
}

}  // namespace mlx_commit
