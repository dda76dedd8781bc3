// A pool of threads that serve jobs in the order of their arrival. The threads never call into Python.
#pragma once
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace dgpuread {

// A thread with staging buffers leaves a job while the GPU is still copying from them. If the threads then sleep, those
// copies run at under half speed, most likely because the bytes are in the caches of cores that have gone deeply idle.
// So for about as long as the copies take, a thread with nothing to do takes only short naps.
constexpr std::chrono::microseconds NAP{50}, NAPPING_TIME{4000};

inline std::atomic<int> forks{0};  // A forked child has none of its parent's threads, and must not wait for them.
inline std::atomic<bool> exiting{false};
inline std::atomic<int> busy_threads{0};

inline void count_forks() {
    pthread_atfork(nullptr, nullptr, [] { ++forks, busy_threads = 0; });
}

// Called at exit, to keep the threads out of the CUDA driver while it shuts down. The wait is bounded, as a disk may hang.
inline void halt_threads() {
    exiting = true;
    for (int waited = 0; busy_threads && waited < 2000; ++waited) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

// State that a job may leave with a thread for later jobs, such as its staging buffers.
struct ThreadState {
    virtual ~ThreadState() = default;
};

// A job is a numbered list of items. Threads take them in order, and each item is taken once. The job's owner must
// wait for the pool, or withdraw the job, before destroying it.
class Job {
  public:
    virtual ~Job() = default;
    virtual void work(std::unique_ptr<ThreadState>& state) = 0;  // Takes items until none is left.
    void cancel() { next_ = items_; }

  protected:
    bool take(size_t& item) { return !exiting && (item = next_++) < items_; }
    size_t items_ = 0;

  private:
    friend class Pool;
    std::atomic<size_t> next_{0};
    int holders_ = 0;  // The queue counts as one, and so does each thread at work on it. The pool's mutex guards it.
};

class Pool {
  public:
    explicit Pool(size_t size) : size_(size) {}
    ~Pool() {
        std::unique_lock lock(mutex_);
        stopping_ = true;
        lock.unlock();
        queued_.notify_all();
        for (auto& thread : threads_) thread.join();
    }

    // Whether the pool was made before a fork, so that its threads do not exist in this process.
    bool inherited() const { return forks_at_start_ != forks; }

    void submit(Job& job) {
        const size_t wanted = std::min(job.items_, size_);
        if (!wanted) return;
        std::unique_lock lock(mutex_);
        while (threads_.size() < size_) threads_.emplace_back([this] { serve(); });
        queue_.push_back(&job);
        ++job.holders_;
        lock.unlock();
        if (wanted == size_) return queued_.notify_all();
        for (size_t i = 0; i < wanted; ++i) queued_.notify_one();
    }

    // Runs a job that needs no thread state to its end. The caller works too, so it never idles behind other jobs.
    void run(Job& job) {
        if (job.items_ > 1) submit(job);
        std::unique_ptr<ThreadState> none;
        job.work(none);
        withdraw(job);
    }

    // Returns whether the job ended within that time.
    bool wait(Job& job, int milliseconds) {
        std::unique_lock lock(mutex_);
        return released_.wait_for(lock, std::chrono::milliseconds(milliseconds), [&] { return !job.holders_; });
    }

    // Drops the items that no thread has taken, and waits for the others.
    void withdraw(Job& job) {
        job.cancel();
        std::unique_lock lock(mutex_);
        dequeue(job);
        released_.notify_all();
        released_.wait(lock, [&] { return !job.holders_; });
    }

  private:
    void dequeue(Job& job) {
        const auto place = std::find(queue_.begin(), queue_.end(), &job);
        if (place != queue_.end()) queue_.erase(place), --job.holders_;
    }

    void serve() {
        pthread_setname_np(pthread_self(), "dgpuread-io");
        std::unique_ptr<ThreadState> state;
        std::unique_lock lock(mutex_);
        for (;;) {
            const auto is_called = [&] { return stopping_ || !queue_.empty(); };
            const auto naps_end = std::chrono::steady_clock::now() + NAPPING_TIME;
            while (state && !is_called() && std::chrono::steady_clock::now() < naps_end) queued_.wait_for(lock, NAP);
            queued_.wait(lock, is_called);
            if (stopping_) return;
            Job& job = *queue_.front();
            ++job.holders_;
            lock.unlock();
            ++busy_threads;
            if (!exiting) job.work(state);
            --busy_threads;
            lock.lock();
            dequeue(job);
            if (!--job.holders_) released_.notify_all();
        }
    }

    const size_t size_;
    const int forks_at_start_ = forks;
    std::mutex mutex_;
    std::condition_variable queued_, released_;
    std::deque<Job*> queue_;
    std::vector<std::thread> threads_;
    bool stopping_ = false;
};

}  // namespace dgpuread
