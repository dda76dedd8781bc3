// Copies byte ranges to the device. Each thread reads a segment into a pinned staging buffer of its own, and then
// copies it to the device on its own stream.
//
// Three waits keep that correct. A thread's stream waits for `ready_`, which follows the target's allocation. A staging
// buffer is refilled only after the event that follows its copy. Whoever uses the data waits for the event that each
// thread records when it leaves the job.
#pragma once
#include "reads.hpp"

namespace dgpuread {

constexpr size_t OVERLAP_LIMIT_BYTES = 128 << 10;  // The driver's overlap flag slows a batch that has a larger copy.
constexpr int64_t LARGEST_GAP_BYTES = 8 << 10;     // Reading a gap this large costs about as much as another system call.
constexpr int64_t PAGE_MASK = 4095;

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
    int (*copy_batch)(char**, const char**, size_t*, size_t, CopyAttributes*, size_t*, size_t, Handle);  // or null before CUDA 13

    int record(Handle& event) const {
        constexpr unsigned NO_TIMING = 2;
        const int status = event ? 0 : create_event(&event, NO_TIMING);
        return status ? status : record_event(event, stream);
    }

    // Whether the address is pinned or on the device.
    bool can_copy_directly(const char* address) const {
        constexpr int MEMORY_TYPE = 2;
        unsigned type = 0;
        void* result = &type;
        return !pointer_attributes(1, &MEMORY_TYPE, &result, address) && type;
    }

    int copy_all(char** targets, const char** sources, size_t* sizes, size_t count) const {
        if (copy_batch && count > 1) {
            constexpr int IN_STREAM_ORDER = 1;
            const unsigned overlap = *std::max_element(sizes, sizes + count) <= OVERLAP_LIMIT_BYTES;
            CopyAttributes attributes{IN_STREAM_ORDER, {}, {}, overlap};
            size_t first = 0;
            return copy_batch(targets, sources, sizes, count, &attributes, &first, 1, stream);
        }
        for (size_t i = 0; i < count; ++i)
            if (const int status = copy(targets[i], sources[i], sizes[i], stream)) return status;
        return 0;
    }
};

// One thread's staging buffers. The most recently used idle buffer is taken first, as it is likely to be in the cache.
struct Ring : ThreadState {
    Ring(const Driver& driver, size_t staging_buffers) : driver(driver), emptied(staging_buffers) {
        while (staging_buffers) idle.push_back(--staging_buffers);
    }
    ~Ring() override {
        for (Handle event : emptied)
            if (event) driver.await_event(event), driver.destroy_event(event);
        if (memory) driver.free_pinned(memory);
    }

    // Marks the buffers whose copies have ended as idle, and waits for one if none is. Returns a CUresult.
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
    std::vector<Handle> emptied;  // for each buffer, the event that follows its last copy
    std::vector<size_t> idle;    // The last one was used most recently.
    std::deque<size_t> copying;  // The oldest copy is first.
};

class DeviceRead : public RangeJob {
  public:
    // Call it on the thread that allocated `output`. All jobs of a pool must use staging buffers of one number and size.
    DeviceRead(const std::vector<Source>& sources, const Range* ranges, size_t count, char* output, const Driver& driver,
               size_t threads, size_t staging_buffers, int64_t staging_bytes)
        : RangeJob(sources), driver_(driver), output_(output), staging_buffers_(staging_buffers), staging_bytes_(staging_bytes) {
        // Large segments use the link best, but there must be enough of them to fill every staging buffer.
        int64_t total = 0;
        for (size_t i = 0; i < count; ++i) total += ranges[i].size;
        segment_bytes_ = std::min(staging_bytes, std::max<int64_t>(SEGMENT_BYTES, total / (threads * staging_buffers) & ~PAGE_MASK));

        std::vector<Placed> direct;  // ranges in pinned or device memory, which need no staging
        int64_t last_source = -1;
        bool is_direct = false;
        for (const Placed& range : place(ranges, count)) {
            const Source& source = sources[range.source];
            if (range.source != last_source)
                is_direct = source.address && driver.can_copy_directly(source.address) && driver.can_copy_directly(source.address + source.size - 1);
            last_source = range.source;
            is_direct ? direct.push_back(range) : plan_staged(range);
        }
        if (!direct.empty()) segments_.push_back({reads_.size(), copies_.size()});
        for (const Placed& range : direct) {
            if (range.source != last_source) joinable_ = false;  // A copy must stay within one allocation.
            last_source = range.source;
            add_copy(int64_t(sources[range.source].address) + range.offset, range.target, range.size);
        }
        items_ = segments_.size();
        segments_.push_back({reads_.size(), copies_.size()});
        succeeded(driver_.record(ready_));
    }

    ~DeviceRead() override {
        for (Handle event : events()) driver_.destroy_event(event);
    }

    bool stages() const { return !reads_.empty(); }

    void work(std::unique_ptr<ThreadState>& state) override {
        size_t segment;
        if (!take(segment)) return;
        if (!state) {
            if (!succeeded(driver_.set_context(driver_.context))) return;
            state = std::make_unique<Ring>(driver_, staging_buffers_);
        }
        bool ordered = false;
        do {
            if (segments_[segment].first_read == segments_[segment + 1].first_read) issue(segment, nullptr, ordered);
            else stage(segment, static_cast<Ring&>(*state), ordered);
        } while (take(segment));
        Handle left = nullptr;
        succeeded(driver_.record(left));
        std::lock_guard guard(mutex_);
        if (left) left_.push_back(left);
    }

    // Call these two only when no thread is at work on the job. They return a CUresult.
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
    struct Segment { size_t first_read, first_copy; };
    struct Copy { int64_t source, target, size; };  // `source` is an offset in the staging buffer, or an address.

    // Adds a range to the current segment, and starts new segments as they fill. Nearby ranges of a file share a read.
    void plan_staged(Placed rest) {
        while (rest.size) {
            Read* last = reads_.empty() ? nullptr : &reads_.back();
            int64_t start = last ? last->target + last->size : segment_bytes_;
            bool extends = last && last->file->source == rest.source && last->offset <= rest.offset &&
                           rest.offset <= last->offset + last->size + LARGEST_GAP_BYTES;
            if (extends) start = last->target + rest.offset - last->offset;
            if (start >= segment_bytes_ || (!extends && reads_.size() - segments_.back().first_read == FILES_PER_ITEM)) {
                segments_.push_back({reads_.size(), copies_.size()});
                start = 0, extends = false;
            }
            const int64_t size = std::min(rest.size, segment_bytes_ - start);
            if (extends) last->size = std::max(last->size, start + size - last->target);
            else add_read(rest.source, rest.offset, size, start);
            add_copy(start, rest.target, size);
            rest.offset += size, rest.target += size, rest.size -= size;
        }
    }

    void add_copy(int64_t source, int64_t target, int64_t size) {
        Copy* last = joinable_ && copies_.size() > segments_.back().first_copy ? &copies_.back() : nullptr;
        if (last && last->source + last->size == source && last->target + last->size == target) last->size += size;
        else copies_.push_back({source, target, size});
        joinable_ = true;
    }

    void stage(size_t segment, Ring& ring, bool& ordered) {
        if (!ring.memory && !succeeded(driver_.allocate_pinned(&ring.memory, staging_buffers_ * staging_bytes_, 0))) return;
        if (!succeeded(ring.reclaim())) return;
        const size_t number = ring.idle.back();
        char* buffer = ring.memory + number * staging_bytes_;
        if (!perform(segments_[segment].first_read, segments_[segment + 1].first_read, buffer)) return;
        issue(segment, buffer, ordered);
        ring.idle.pop_back(), ring.copying.push_back(number);
        succeeded(driver_.record(ring.emptied[number]));
    }

    // Queues a segment's copies. A thread waits for `ready_` only here, after its first read, because threads that
    // wake together would otherwise queue for the driver's lock.
    void issue(size_t segment, const char* base, bool& ordered) {
        if (!ordered && !(ordered = succeeded(driver_.stream_await_event(driver_.stream, ready_, 0)))) return;
        std::vector<char*> targets;
        std::vector<const char*> sources;
        std::vector<size_t> sizes;
        for (size_t i = segments_[segment].first_copy; i < segments_[segment + 1].first_copy; ++i) {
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
    const size_t staging_buffers_;
    const int64_t staging_bytes_;
    int64_t segment_bytes_;
    std::vector<Segment> segments_;
    std::vector<Copy> copies_;
    bool joinable_ = true;  // whether the next copy may extend the last one
    Handle ready_ = nullptr;
    std::mutex mutex_;
    std::vector<Handle> left_;  // the event that each thread recorded when it left the job
};

}  // namespace dgpuread
