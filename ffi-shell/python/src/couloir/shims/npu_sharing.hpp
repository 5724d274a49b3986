// Tensors that torch.multiprocessing passes between processes.
//
// torch_npu keeps a sent block allocated until its receivers have let go, so its export lasts until the block is freed.
// Only a sleep needs it to end sooner.
#pragma once

#include <ATen/MapAllocator.h>
#include <unistd.h>

#include <cerrno>

#include "npu_ledger.hpp"

namespace {

caching::ShareableHandle send_block(void *addr, const Block &block) {
    Sent fresh;
    // For a block that has been sent before, this makes no driver call.
    check(couloir_torch_npu_export(block.pool, addr, block.size, &fresh.offset, &fresh.exported));
    std::lock_guard<std::mutex> guard(ledger.lock);
    auto [entry, is_first] = ledger.sent.emplace(addr, fresh);
    if (!is_first) check(couloir_export_destroy(fresh.exported));
    ++entry->second.uncounted;
    ledger.blocks.at(addr).was_sent = true;
    couloir_range bytes;
    check(couloir_export_bytes(entry->second.exported, &bytes));
    return {static_cast<ptrdiff_t>(entry->second.offset), std::string(static_cast<char *>(bytes.addr), bytes.len)};
}

std::shared_ptr<void> receive_block(couloir_pool pool, const std::string &handle) {
    couloir_import imported;
    couloir_range range;
    check(couloir_torch_npu_import(pool, handle.data(), handle.size(), &imported));
    check(couloir_import_range(imported, &range));
    return {range.addr, [imported](void *) {
                if (is_npu_running()) complain_unless_ok(couloir_import_destroy(imported));
            }};
}

bool has_let_go(const Counter &counter) {
    try {
        int flags = at::ALLOCATOR_MAPPED_SHAREDMEM | at::ALLOCATOR_MAPPED_NOCREATE;
        auto file = at::RefcountedMapAllocator::makeDataPtr(counter.file.c_str(), flags, 8 * (counter.index + 1), nullptr);
        return static_cast<volatile int64_t *>(file.get())[counter.index] <= 0;
    } catch (const c10::Error &) {
        // The file goes when all of its counters have. Any other failure says nothing of them.
        return access(("/dev/shm" + counter.file).c_str(), F_OK) != 0 && errno == ENOENT;
    }
}

void count_sending(void *addr, Counter counter) {
    std::lock_guard<std::mutex> guard(ledger.lock);
    auto found = ledger.sent.find(addr);
    if (found == ledger.sent.end()) return;
    auto &counters = found->second.counters;
    // Looking only when the list must grow keeps the cost of a sending constant.
    if (counters.size() == counters.capacity())
        counters.erase(std::remove_if(counters.begin(), counters.end(), has_let_go), counters.end());
    counters.push_back(std::move(counter));
    --found->second.uncounted;
}

// Has torch_npu free the tensors that it has kept for receivers that have since let go. Returns whether any went.
bool collect_sent() {
    if (is_launch_thread()) return false;  // Their events are destroyed through its queue.
    bool has_freed = false;
    for (const auto &name : caching::FreeNPUMemoryCallbacksRegistry()->Keys())
        if (auto callback = caching::FreeNPUMemoryCallbacksRegistry()->Create(name)) has_freed |= callback->Execute();
    return has_freed;
}

// Ends the exports that no receiver has any more.
void end_unused_exports() {
    std::lock_guard<std::mutex> guard(ledger.lock);
    for (auto entry = ledger.sent.begin(); entry != ledger.sent.end();) {
        const Sent &sent = entry->second;
        bool is_unused = sent.uncounted == 0 && std::all_of(sent.counters.begin(), sent.counters.end(), has_let_go);
        if (is_unused) complain_unless_ok(couloir_export_destroy(sent.exported));
        entry = is_unused ? ledger.sent.erase(entry) : std::next(entry);
    }
}

}  // namespace
