// torch_npu's NPUAllocator, on couloir's pools.
//
// torch_npu's own allocator stays behind it, as `native`. It keeps the MemPools that have an allocator of their own,
// frees operator workspaces, and checks each call about a MemPool first, so that errors are the usual ones.
//
// The class differs between releases. couloir/_npu_shim.py defines a HAS_ macro for each name that the header has.
#pragma once

// Some releases use it and do not include it.
#include <cstring>

#include "npu_checkpoints.hpp"
#include "npu_pressure.hpp"
#include "npu_snapshot.hpp"

namespace {

class Allocator final : public caching::NPUAllocator {
public:
    explicit Allocator(caching::NPUAllocator *native) : native(native) {}

    // It is never destroyed. Were the base's destructor reachable, so would be its inline methods, and some of those call
    // functions that torch_npu does not export.
    ~Allocator() override { std::abort(); }

    // Setting up

    void init(int count) override { native->init(devices = std::min(count, DEVICES)); }

    bool initialized() override { return native->initialized(); }

    std::string name() override { return "couloir"; }

    void setMemoryFraction(double fraction, int device) override {
        native->setMemoryFraction(fraction, device);
        // A limit of 0 would mean none.
        uint64_t limit = std::max<uint64_t>(1, fraction * free_and_total(device).second);
        // With torch_npu's own allocator this call waits for nothing, and programs may count on that.
        check(couloir_device_set_limit(device_of(checked(device)), limit, /* waits: */ false));
        is_started[device] = true;
    }

#ifdef HAS_getMemoryFraction
    double getMemoryFraction(int device) override {
        uint64_t limit = 0;
        check(couloir_device_limit(device_of(checked(device)), &limit));
        return limit == 0 ? 1.0 : std::min(1.0, static_cast<double>(limit) / free_and_total(device).second);
    }
#endif

    // Allocating

    c10::DataPtr allocate(size_t size) override {
        if (size == 0) return {nullptr, nullptr, delete_block, npu(current_device())};
        NPUStream stream = c10_npu::getCurrentNPUStream();
        ThreadState &thread = this_thread();
        void *addr = allocate_here(thread, size, 0, stream.device_index(), remember_often(thread, stream));
        if (C10_UNLIKELY(addr == nullptr)) return from_native([&] { return native->allocate(size); });
        return {addr, addr, delete_block, stream.device()};
    }

    c10::DataPtr allocate_with_aligned(size_t size, size_t kibibytes) const override {
        auto *self = const_cast<Allocator *>(this);
        if (size == 0 || kibibytes == 0) return self->allocate(size);
        TORCH_CHECK(kibibytes < size_t{1} << 32 && size < size_t{1} << 62, "couloir: the size or alignment is too large");
        // The pools know only powers of two. For any other, the tensor starts further into its block.
        size_t align = kibibytes << 10, power = align & -align;
        NPUStream stream = c10_npu::getCurrentNPUStream();
        void *addr = self->allocate_here(thread_state, size + align - power, power, stream.device_index(), remember(stream));
        if (addr == nullptr) return from_native([&] { return native->allocate_with_aligned(size, kibibytes); });
        uintptr_t start = (reinterpret_cast<uintptr_t>(addr) + align - 1) / align * align;
        return {reinterpret_cast<void *>(start), addr, delete_block, stream.device()};
    }

    void *raw_alloc(size_t size) override {
        return size == 0 ? nullptr : raw_alloc_with_stream(size, remember_often(thread_state, c10_npu::getCurrentNPUStream()));
    }

    void *raw_alloc_with_stream(size_t size, aclrtStream stream) override {
        if (size == 0) return nullptr;
        void *addr = allocate_here(thread_state, size, 0, current_device(), stream);
        return addr != nullptr ? addr : from_native([&] { return native->raw_alloc_with_stream(size, stream); });
    }

    void raw_delete(void *addr) override {
        if (addr != nullptr && !free_block(addr)) native->raw_delete(addr);
    }

    c10::DeleterFnPtr raw_deleter() const override { return delete_block; }

    void copy_data(void *to, const void *from, size_t size) const override { native->copy_data(to, from, size); }

    void *getBaseAllocation(void *addr, size_t *size) override {
        std::optional<Block> block = find_block(addr);
        if (!block) return native->getBaseAllocation(addr, size);
        if (size != nullptr) *size = block->len;
        return addr;
    }

    // Streams. A warm allocation or free makes no driver call. A free after these queues one event for each stream, as
    // torch_npu's does.

#ifdef HAS_DeviceAllocator
    void recordStream(const c10::DataPtr &data, c10::Stream user) override { recordStream(data, NPUStream(user)); }
#endif

    void recordStream(const c10::DataPtr &data, NPUStream user) override {
        void *addr = is_ours(data) ? data.get_context() : data.get();
        if (!is_ours(data) && !notes.of(addr).was_sent) return native->recordStream(data, user);
        std::optional<Block> block = find_block(addr);
        if (!block) return;
        couloir_stream stream = stream_for(block->device, user);
        check(couloir_pool_use_on(block->pool, addr, &stream));
        notes.tell(COULOIR_NPU_STREAM_RECORDED, addr, stream.handle);
    }

    void eraseStream(const c10::DataPtr &data, NPUStream user) override {
        if (!is_ours(data)) return native->eraseStream(data, user);
        if (std::optional<Block> block = find_block(data.get_context()))
            withdraw_use(data.get_context(), *block, user);
    }

#ifdef HAS_getBlockPtr
    // Ours is the block's address with its lowest bit set, which tells it from a pointer to one of torch_npu's records.
    void *getBlockPtr(const c10::DataPtr &data) override {
        return is_ours(data) ? static_cast<char *>(data.get_context()) + 1 : native->getBlockPtr(data);
    }

    void recordHcclWorkForBlock(void *marked, void *work) override {
        if (!is_marked(marked)) return marked != nullptr ? native->recordHcclWorkForBlock(marked, work) : void();
        std::optional<Block> block = find_block(unmarked(marked));
        auto guard = notes.lock_to_add();
        if (block) notes.collectives[unmarked(marked)] = {work, *block};
    }

    void eraseStreamWithBlockPtr(void *marked, NPUStream user, void *work) override {
        if (!is_marked(marked)) return marked != nullptr ? native->eraseStreamWithBlockPtr(marked, user, work) : void();
        if (is_forked) return;
        std::unique_lock<Mutex> guard(notes.lock);
        auto found = notes.collectives.find(unmarked(marked));
        if (found == notes.collectives.end() || found->second.work != work) return;
        Block block = found->second.block;
        notes.collectives.erase(found);
        guard.unlock();
        withdraw_use(unmarked(marked), block, user);
    }
#endif

    // Giving memory back

    using caching::NPUAllocator::emptyCache;

    void emptyCache(bool check_error) override { emptyCacheImpl(check_error, true); }

    void emptyCacheImpl(bool check_error, bool free_physical) override {
        if (is_forked) return;
        if (has_sent && is_npu_running()) clear_abandoned_counters(), collect_sent();
        if (may_empty_native()) native->emptyCacheImpl(check_error, true);
        for (int device = 0; free_physical && device < devices; ++device) trim(device, check_error);
    }

    // It is there to join idle pages under new addresses, which the pools do by themselves.
    void emptyVirtAddrCache(bool check_error) override { emptyCacheImpl(check_error, false); }

    void FreeDeviceCachedMemory(int device) override {
        if (may_empty_native()) native->FreeDeviceCachedMemory(device);
        trim(checked(device), false);
    }

    // Graph pools and MemPools

    void beginAllocateToPool(c10::DeviceIndex device, MempoolId_t id, std::function<bool(aclrtStream)> includes) override {
        // A MemPool's scope takes the current stream at once. A graph's does not yet, as its capture has yet to begin.
        aclrtStream current = remember(c10_npu::getCurrentNPUStream(checked(device)));
        auto capture = includes(current) ? nullptr : std::make_unique<Capture>(device);
        native->beginAllocateToPool(device, id, includes);
        scopes.begin(device, id, std::move(includes), std::move(capture));
    }

    void endAllocateToPool(c10::DeviceIndex device, MempoolId_t id) override {
        scopes.end(device, id);
        native->endAllocateToPool(device, id);
        check(COULOIR_OK);
    }

    void releasePool(c10::DeviceIndex device, MempoolId_t id) override {
        if (is_forked) return;
        native->releasePool(device, id);
        scopes.remove_user(device, id);
    }

#ifdef HAS_hasCapturesUnderway
    // torch_npu then drains its queue at each wait between streams, so that ACL knows which have joined the capture.
    bool hasCapturesUnderway(c10::DeviceIndex device) override {
        bool is_capturing = false;
        if (whole_process.opened(checked(device)).id != 0) check(couloir_device_is_capturing(device_of(device), &is_capturing));
        return is_capturing;
    }
#endif

#ifdef HAS_markCaptureBegin
    void markCaptureBegin(c10::DeviceIndex device) override {
        native->markCaptureBegin(device);
        scopes.mark_capture_begin(device);
    }

    void markCaptureEnd(c10::DeviceIndex device) override {
        scopes.mark_capture_end(device);
        native->markCaptureEnd(device);
        check(COULOIR_OK);
    }
#endif

#ifdef HAS_createOrIncrefPool
    void createOrIncrefPool(c10::DeviceIndex device, MempoolId_t id, std::shared_ptr<NPUAllocator> own) override {
        native->createOrIncrefPool(device, id, own);
        scopes.add_user(device, id);
        if (own != nullptr) scopes.make_foreign(device, id);
    }

    // A MemPool's destructor calls this.
    void emptyCache(MempoolId_t id) override {
        if (id == NO_MEMPOOL || is_forked) return emptyCache(true);
        if (may_empty_native() && is_npu_running()) native->emptyCache(id);
        for (int device = 0; device < devices; ++device) trim(device, false);
    }
#endif

#ifdef HAS_getPoolUseCount
    int getPoolUseCount(c10::DeviceIndex device, MempoolId_t id) override { return native->getPoolUseCount(device, id); }
#endif

#ifdef HAS_setUseOnOOM
    void setUseOnOOM(c10::DeviceIndex device, MempoolId_t id, bool is_used) override {
        native->setUseOnOOM(device, id, is_used);
        scopes.set_use_on_oom(device, id, is_used);
    }

    // Each tensor is to have a segment of its own, and the pools have no segments.
    void setNoSplit(c10::DeviceIndex device, MempoolId_t id) override {
        native->setNoSplit(device, id);
        scopes.make_foreign(device, id);
    }
#endif

    bool checkPoolLiveAllocations(c10::DeviceIndex device, MempoolId_t id, const std::unordered_set<void *> &expected) override {
        if (!scopes.is_ours(device, id)) return native->checkPoolLiveAllocations(device, id, expected);
        auto live = blocks_in(device, id);
        auto is_expected = [&](const auto &entry) { return expected.count(entry.first) > 0; };
        return live.size() == expected.size() && std::all_of(live.begin(), live.end(), is_expected);
    }

    std::shared_ptr<caching::AllocatorState> getCheckpointState(c10::DeviceIndex device, MempoolId_t id) override {
        if (!scopes.is_ours(checked(device), id)) return native->getCheckpointState(device, id);
        return std::make_shared<Checkpoint>(device, id);
    }

    caching::CheckpointDelta setCheckpointPoolState(c10::DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
        auto *ours = dynamic_cast<Checkpoint *>(state.get());
        if (ours == nullptr) return native->setCheckpointPoolState(checked(device), std::move(state));
        TORCH_CHECK(ours->device == device, "couloir: the checkpoint is of ", npu(ours->device));
        return ours->restore();
    }

    // Statistics, snapshots and observers

#ifdef HAS_DeviceAllocator
    using StatsDevice = c10::DeviceIndex;

    caching::SnapshotInfo snapshot(MempoolId_t id) override {
        caching::SnapshotInfo snapshot = native->snapshot(id);
        return complete_snapshot(snapshot, id), snapshot;
    }

    std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override { return native->getMemoryInfo(device); }
#else
    using StatsDevice = int;

    caching::SnapshotInfo snapshot() override {
        caching::SnapshotInfo snapshot = native->snapshot();
        return complete_snapshot(snapshot, NO_MEMPOOL), snapshot;
    }
#endif

    DeviceStats getDeviceStats(StatsDevice device) override {
        DeviceStats stats = native->getDeviceStats(device);
        with_statistics(checked(device), [&](Statistics &ours, const couloir_stats &pools) { ours.add_to(stats, pools); });
        return stats;
    }

    void resetAccumulatedStats(StatsDevice device) override {
        native->resetAccumulatedStats(device);
        with_statistics(checked(device), std::mem_fn(&Statistics::reset_accumulated));
    }

    void resetPeakStats(StatsDevice device) override {
        native->resetPeakStats(device);
        for (couloir_pool pool : open_pools(checked(device))) check(couloir_pool_reset_peaks(pool));
        with_statistics(checked(device), std::mem_fn(&Statistics::reset_peaks));
    }

    void cacheInfo(int device, size_t *cached, size_t *largest) override {
        native->cacheInfo(checked(device), cached, largest);
        couloir_stats pools = totals_of(device);
        *cached += pools.held_bytes - pools.block_bytes;
        // Idle pages can be joined into one block.
        *largest = std::max<size_t>(*largest, pools.idle_bytes);
    }

    void recordHistory(bool enable, caching::CreateContextFn gather, size_t most, RecordContext when) override {
        native->recordHistory(enable, gather, most, when);
        auto guard = enable ? notes.lock_to_add() : std::unique_lock<Mutex>(notes.lock);
        notes.history.configure(enable, gather, most, when);
        keep_journals(notes.history.is_wanted());
    }

    bool isHistoryEnabled() override {
        std::lock_guard<Mutex> guard(notes.lock);
        return notes.history.is_on();
    }

#ifdef HAS_attachAllocatorTraceTracker
    void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
        native->attachAllocatorTraceTracker(tracker);
        auto guard = notes.lock_to_add();
        if (!notes.history.is_wanted()) keep_journals(true);
        notes.history.attach(std::move(tracker));
    }
#endif

    void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
        native->attachOutOfMemoryObserver(observer);
        std::lock_guard<Mutex> guard(notes.lock);
        observers.push_back(std::move(observer));
    }

#ifdef HAS_attachOomRejectionObserver
    // It hears of refusals that come before the cache is flushed, and ours never do.
    void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
        native->attachOomRejectionObserver(std::move(observer));
    }
#endif

    // Other processes

    caching::ShareableHandle shareIpcHandle(void *addr) override {
        has_sent = true;
        std::optional<Block> block = find_block(addr);
        return block ? send_block(addr, *block) : native->shareIpcHandle(addr);
    }

    std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
        return receive_block(pool_of(whole_process, checked(current_device())), handle);
    }

    void buildServerMemMapForHccl(int, std::shared_ptr<c10d_npu::HCCLComm>) override {
        TORCH_CHECK_NOT_IMPLEMENTED(false, "couloir cannot register its memory for HCCL_ZERO_COPY: unset that");
    }

    // Recovering from faults

    bool checkUceInMemPool(int) override {
        TORCH_CHECK_NOT_IMPLEMENTED(false, "couloir cannot tell which tensors a memory fault has hit: torch_npu shows "
                                           "the addresses only to its own allocator. Take them all to be unsafe");
    }

    void markAllBlockUnsafe(int device) override {
        native->markAllBlockUnsafe(checked(device));
        auto guard = notes.lock_to_add();
        for (auto &[addr, block] : live_blocks(device)) notes.blocks[addr].is_unsafe = true;
    }

    bool checkBlockIsSafe(const c10::DataPtr &data) override {
        return is_ours(data) ? !notes.of(data.get_context()).is_unsafe : native->checkBlockIsSafe(data);
    }

    void updateBlockToSafe(const c10::DataPtr &data) override {
        if (!is_ours(data)) return native->updateBlockToSafe(data);
        std::lock_guard<Mutex> guard(notes.lock);
        if (auto found = notes.blocks.find(data.get_context()); found != notes.blocks.end()) found->second.is_unsafe = false;
    }

    // A device has been restarted, which ended all of its work. torch_npu does not say which, so the others' must end too.
    void cleanEvent() override {
        native->cleanEvent();
        for (int device = 0; device < devices; ++device) {
            auto pools = open_pools(device);
            if (pools.empty() || !drain_launch_queue(nullptr, device, nullptr)) continue;
            for (couloir_pool pool : pools) check(couloir_pool_all_streams_finished(pool));
        }
        follow_rebuilt_streams();
    }

private:
    static bool is_ours(const c10::DataPtr &data) { return data.get_deleter() == delete_block; }

    static bool is_marked(void *block) { return (reinterpret_cast<uintptr_t>(block) & 1) != 0; }

    static void *unmarked(void *block) { return static_cast<char *>(block) - 1; }

    static int current_device() {
        int device = 0;
        TORCH_CHECK(c10_npu::GetDevice(&device) == ACL_SUCCESS, "couloir: there is no current NPU");
        return device;
    }

    c10::DeviceIndex checked(int device) const {
        ensure_not_forked();
        TORCH_CHECK(device >= 0 && device < devices, "Invalid device argument ", device, ": did you call init?");
        return static_cast<c10::DeviceIndex>(device);
    }

    // Returns null if the block is for torch_npu's own allocator to give.
    C10_ALWAYS_INLINE void *allocate_here(const ThreadState &thread, size_t size, size_t align, int device, aclrtStream stream) {
        bool is_plain = is_started[checked(device)].load(std::memory_order_relaxed) && align == 0 &&
                        thread.region == nullptr && !thread.has_own_pages && !scopes.any() && !notes.are_kept();
        if (C10_UNLIKELY(!is_plain)) return allocate_routed(size, align, device, stream);
        couloir_pool pool = pool_of(whole_process, device);
        couloir_range range;
        if (couloir_status status = couloir_torch_npu_allocate(device, size, stream, &range)) refuse(status, {}, device, stream, size);
        return adopt_block(thread, pool, range, size, device);
    }

    C10_NOINLINE void *allocate_routed(size_t size, size_t align, int device, aclrtStream stream) {
        if (!is_started[device].load(std::memory_order_relaxed)) start(device);
        Pools *region = thread_state.region;
        bool has_own_pages = thread_state.has_own_pages;
        couloir_pool pool = pool_of(region != nullptr ? *region : whole_process, device);
        Route route = scopes.any() ? scopes.route(device, stream, pool) : Route{};
        TORCH_CHECK(!has_own_pages || route.mempool == NO_MEMPOOL, "couloir: a tensor in a graph or a MemPool cannot have its own pages");
        if (route.is_foreign) return nullptr;
        route.has_own_pages = has_own_pages;
        if (region != nullptr) align = std::max(align, region->alignment.load(std::memory_order_relaxed));
        void *addr = nullptr;
        if (couloir_status status = allocate_block(pool, route, device, stream, size, align, nullptr, &addr)) refuse(status, route, device, stream, size);
        return addr;
    }

    // When the device is full, torch_npu's own allocator gives up its cache, and knows nothing of our idle pages.
    template <typename Allocate>
    C10_NOINLINE static std::invoke_result_t<Allocate> from_native(Allocate allocate) {
        try {
            return allocate();
        } catch (const c10::OutOfMemoryError &) {
            if (trim(current_device(), true) == 0) throw;
        }
        return allocate();
    }

    // A tensor that has outlived a restart is used on the stream that has taken its own stream's place.
    void follow_rebuilt_streams() const {
        ++restarts;
        for (int device = 0; device < devices; ++device) {
            for (auto &[addr, block] : live_blocks(device)) {
                std::optional<NPUStream> own = recall(block.stream);
                couloir_stream stream{own ? remember(*own) : block.stream, nullptr};
                // Another thread may have freed the block since.
                if (stream.handle != block.stream) couloir_pool_use_on(block.pool, addr, &stream);
            }
        }
    }

    // PYTORCH_NPU_ALLOC_CONF can set a fraction, which only torch_npu's own allocator has read.
    C10_NOINLINE void start(int device) {
#ifdef HAS_getMemoryFraction
        if (double fraction = native->getMemoryFraction(device); fraction < 1) setMemoryFraction(fraction, device);
#endif
        is_started[device] = true;
    }

    [[noreturn]] C10_NOINLINE void refuse(couloir_status status, const Route &route, int device, aclrtStream stream, size_t size) {
        TORCH_CHECK(status != COULOIR_SUSPENDED, "couloir: a tensor cannot be made in memory that is asleep: wake() it first");
        bool is_absurd = status == COULOIR_INVALID_ARGUMENT && size >> 60 != 0;
        check(status == COULOIR_OUT_OF_MEMORY || is_absurd ? COULOIR_OK : status);
        std::string why = couloir_last_error();
        report_out_of_memory(route, device, stream, size);
        C10_THROW_ERROR(OutOfMemoryError, c10::str("NPU out of memory. couloir: ", why));
    }

    void report_out_of_memory(const Route &route, int device, aclrtStream stream, size_t size) {
        auto [free, total] = free_and_total(device);
        uint64_t limit = 0;
        check(couloir_device_limit(device_of(device), &limit));
        int64_t allocated = 0;
        with_statistics(device, [&](Statistics &ours, const couloir_stats &) { ++ours.ooms, allocated = ours.allocated_bytes(); });
        Stack stack = notes.history.gather(RecordContext::STATE);
        auto guard = notes.lock_up_to_date(device);
        notes.history.add(TraceEntry::OOM, device, reinterpret_cast<void *>(free), size, stream, route.mempool, stack);
        auto listening = observers;
        guard.unlock();
        c10::reportOutOfMemoryToProfiler(size, allocated, totals_of(device).held_bytes, npu(device));
        for (auto &observer : listening) observer(device, size, limit != 0 ? limit : total, free);
    }

    // The name of `stream` in a pool on `device`, which can tell another device's stream only by its context.
    static couloir_stream stream_for(int device, NPUStream stream) {
        couloir_stream named{remember(stream), nullptr};
        if (stream.device_index() != device) {
            c10::DeviceGuard guard(stream.device());
            TORCH_CHECK(aclrtGetCurrentContext(&named.context) == ACL_SUCCESS, "couloir: no context on ", stream.device());
        }
        return named;
    }

    // torch_npu asks for this once the current stream has waited for `user`, which helps only if that is the block's own.
    static void withdraw_use(void *addr, const Block &block, NPUStream user) {
        if (addr == nullptr || c10_npu::getCurrentNPUStream(block.device).stream(false) != block.stream) return;
        couloir_stream stream = stream_for(block.device, user), own{block.stream, nullptr};
        couloir_status status = couloir_pool_withdraw_use(block.pool, addr, &stream, &own);
        // The addresses of a freed block can have gone back to the driver.
        if (status != COULOIR_BAD_ADDRESS) check(status);
        notes.tell(COULOIR_NPU_STREAM_ERASED, addr, stream.handle);
    }

    caching::NPUAllocator *const native;
    int devices = 0;
    std::atomic<bool> is_started[DEVICES]{};
    std::vector<caching::OutOfMemoryObserver> observers;  // under the lock of the notes
};

}  // namespace
