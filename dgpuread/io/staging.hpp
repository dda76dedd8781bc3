// Byte ranges to the device: each thread reads a load into a pinned slot of its own, and copies it on its own stream.
//
// Three waits keep that right. A thread's stream waits for `ready_`, which follows the target's allocation. A slot is
// refilled only after the event that follows its copy. And whoever uses the data waits for the event that each thread
// records when it leaves the job.
#pragma once
#include "reads.hpp"

namespace dgpuread {

constexpr size_t OVERLAP_LIMIT = 128 << 10;  // the overlap flag slows a batch that holds a larger copy
constexpr int64_t LARGEST_GAP = 8 << 10;     // reading this much more costs about as much as another system call

using Handle = void*;
struct CopyAttributes { int source_order, source_hint[2], target_hint[2]; unsigned flags; };  // CUmemcpyAttributes

// The context and the entry points, in the order of DRIVER_FUNCTIONS in fetch.py.
struct Driver {
    Handle context, stream;
    int (*set_context)(Handle);
    int (*allocate_pinned)(char**, size_t, unsigned);
    int (*free_pinned)(char*);
    int (*pointer_attributes)(unsigned, const int*, void**, const char*);
    int (*create_event)(Handle*, unsigned);
    int (*destroy_event)(Handle);
    int (*record_event)(Handle, Handle);
    int (*query_event)(Handle);
    int (*await_event)(Handle);
    int (*stream_await_event)(Handle, Handle, unsigned);
    int (*copy)(char*, const char*, size_t, Handle);
    int (*copy_batch)(char**, const char**, size_t*, size_t, CopyAttributes*, size_t*, size_t, Handle);  // or null

    int record(Handle& event) const {
        constexpr unsigned NO_TIMING = 2;
        const int status = event ? 0 : create_event(&event, NO_TIMING);
        return status ? status : record_event(event, stream);
    }

    // Whether the address is pinned or on the device.
    bool knows(const char* address) const {
        constexpr int MEMORY_TYPE = 2;
        unsigned type = 0;
        void* result = &type;
        return !pointer_attributes(1, &MEMORY_TYPE, &result, address) && type;
    }

    int copy_all(char** targets, const char** sources, size_t* sizes, size_t count) const {
        if (copy_batch && count > 1) {
            constexpr int IN_STREAM_ORDER = 1;
            const unsigned overlap = *std::max_element(sizes, sizes + count) <= OVERLAP_LIMIT;
            CopyAttributes attributes{IN_STREAM_ORDER, {}, {}, overlap};
            size_t first = 0;
            return copy_batch(targets, sources, sizes, count, &attributes, &first, 1, stream);
        }
        for (size_t i = 0; i < count; ++i)
            if (const int status = copy(targets[i], sources[i], sizes[i], stream)) return status;
        return 0;
    }
};

// One thread's pinned slots. It uses only as many as the copies' delay calls for, since few stay in the cache.
struct Ring : ThreadState {
    Ring(const Driver& driver, size_t slots) : driver(driver), emptied(slots) {
        while (slots) idle.push_back(--slots);
    }
    ~Ring() override {
        for (Handle event : emptied)
            if (event) driver.await_event(event), driver.destroy_event(event);
        if (memory) driver.free_pinned(memory);
    }

    // Makes sure of an idle slot, and returns a CUresult.
    int reclaim() {
        for (; !copying.empty(); copying.pop_front()) {
            const Handle oldest = emptied[copying.front()];
            if (const int status = idle.empty() ? driver.await_event(oldest) : driver.query_event(oldest))
                return idle.empty() ? status : 0;
            idle.push_back(copying.front());
        }
        return 0;
    }

    const Driver driver;
    char* memory = nullptr;
    std::vector<Handle> emptied;
    std::vector<size_t> idle;    // the last was used most recently
    std::deque<size_t> copying;  // oldest first
};

class DeviceRead : public RangeJob {
  public:
    // Call it on the thread that allocated `output`. Every job of one pool has the same slots.
    DeviceRead(const std::vector<Source>& sources, const Range* ranges, size_t count, char* output, const Driver& driver,
               size_t slots, int64_t slot_bytes)
        : RangeJob(sources), driver_(driver), output_(output), slots_(slots), slot_bytes_(slot_bytes) {
        std::vector<Placed> direct;
        int64_t known = -1;
        bool is_direct = false;
        for (const Placed& range : place(ranges, count)) {
            const Source& source = sources[range.source];
            if (range.source != known)
                is_direct = source.address && driver.knows(source.address) && driver.knows(source.address + source.size - 1);
            known = range.source;
            is_direct ? direct.push_back(range) : plan_staged(range);
        }
        if (!direct.empty()) loads_.push_back({reads_.size(), copies_.size()});
        for (const Placed& range : direct) {
            if (range.source != known) joinable_ = false;  // a copy must stay within one allocation
            known = range.source;
            add_copy(int64_t(sources[range.source].address) + range.offset, range.target, range.size);
        }
        items_ = loads_.size();
        loads_.push_back({reads_.size(), copies_.size()});
        succeeded(driver_.record(ready_));
    }

    ~DeviceRead() override {
        for (Handle event : events()) driver_.destroy_event(event);
    }

    bool stages() const { return !reads_.empty(); }

    void work(std::unique_ptr<ThreadState>& state) override {
        size_t load;
        if (!take(load)) return;
        if (!state) {
            if (!succeeded(driver_.set_context(driver_.context))) return;
            state = std::make_unique<Ring>(driver_, slots_);
        }
        bool ordered = false;
        do {
            if (loads_[load].first_read == loads_[load + 1].first_read) issue(load, nullptr, ordered);
            else stage(load, static_cast<Ring&>(*state), ordered);
        } while (take(load));
        Handle left = nullptr;
        succeeded(driver_.record(left));
        std::lock_guard guard(mutex_);
        if (left) left_.push_back(left);
    }

    // These two are for when no thread is at work, and return a CUresult.
    int order_stream_after_copies() const {
        int status = driver_.set_context(driver_.context);
        for (Handle event : events()) status = status ? status : driver_.stream_await_event(driver_.stream, event, 0);
        return status;
    }

    int await_copies() const {
        int status = driver_.set_context(driver_.context);
        for (Handle event : events()) status = status ? status : driver_.await_event(event);
        return status;
    }

  private:
    struct Load { size_t first_read, first_copy; };
    struct Copy { int64_t source, target, size; };  // from an offset in the slot, or from an address

    void plan_staged(Placed rest) {
        while (rest.size) {
            Read* last = reads_.empty() ? nullptr : &reads_.back();
            int64_t start = last ? last->target + last->size : slot_bytes_;
            bool extends = last && last->file->source == rest.source && last->offset <= rest.offset &&
                           rest.offset <= last->offset + last->size + LARGEST_GAP;
            if (extends) start = last->target + rest.offset - last->offset;
            if (start >= slot_bytes_ || (!extends && reads_.size() - loads_.back().first_read == FILES_PER_ITEM)) {
                loads_.push_back({reads_.size(), copies_.size()});
                start = 0, extends = false;
            }
            const int64_t size = std::min(rest.size, slot_bytes_ - start);
            if (extends) last->size = std::max(last->size, start + size - last->target);
            else add_read(rest.source, rest.offset, size, start);
            add_copy(start, rest.target, size);
            rest.offset += size, rest.target += size, rest.size -= size;
        }
    }

    void add_copy(int64_t source, int64_t target, int64_t size) {
        Copy* last = joinable_ && copies_.size() > loads_.back().first_copy ? &copies_.back() : nullptr;
        if (last && last->source + last->size == source && last->target + last->size == target) last->size += size;
        else copies_.push_back({source, target, size});
        joinable_ = true;
    }

    void stage(size_t load, Ring& ring, bool& ordered) {
        if (!ring.memory && !succeeded(driver_.allocate_pinned(&ring.memory, slots_ * slot_bytes_, 0))) return;
        if (!succeeded(ring.reclaim())) return;
        const size_t number = ring.idle.back();
        char* slot = ring.memory + number * slot_bytes_;
        if (!perform(loads_[load].first_read, loads_[load + 1].first_read, slot)) return;
        issue(load, slot, ordered);
        ring.idle.pop_back(), ring.copying.push_back(number);
        succeeded(driver_.record(ring.emptied[number]));
    }

    // The wait for `ready_` comes after a thread's first read: threads that wake together would queue for the driver.
    void issue(size_t load, const char* base, bool& ordered) {
        if (!ordered && !(ordered = succeeded(driver_.stream_await_event(driver_.stream, ready_, 0)))) return;
        std::vector<char*> targets;
        std::vector<const char*> sources;
        std::vector<size_t> sizes;
        for (size_t i = loads_[load].first_copy; i < loads_[load + 1].first_copy; ++i) {
            targets.push_back(output_ + copies_[i].target);
            sources.push_back(reinterpret_cast<const char*>(int64_t(base) + copies_[i].source));
            sizes.push_back(copies_[i].size);
        }
        succeeded(driver_.copy_all(targets.data(), sources.data(), sizes.data(), sizes.size()));
    }

    bool succeeded(int status) { return !status || fail(DRIVER_ERROR, 0, status); }

    std::vector<Handle> events() const {
        std::vector<Handle> all = left_;
        if (ready_) all.push_back(ready_);
        return all;
    }

    const Driver driver_;
    char* const output_;
    const size_t slots_;
    const int64_t slot_bytes_;
    std::vector<Load> loads_;
    std::vector<Copy> copies_;
    bool joinable_ = true;
    Handle ready_ = nullptr;
    std::mutex mutex_;
    std::vector<Handle> left_;
};

}  // namespace dgpuread
