// Tensors that torch.multiprocessing passes between processes.
//
// torch_npu keeps a sent block allocated until its receivers have let go, so its export lasts until the block is freed.
// Only a sleep needs it to end sooner.
#pragma once

#include "npu_blocks.hpp"

namespace {

std::atomic<bool> has_sent{false};

caching::ShareableHandle send_block(void *addr, const Block &block) {
    Sent fresh{block};
    // For a block that has been sent before, this makes no driver call.
    check(couloir_torch_npu_export(block.pool, addr, block.size, &fresh.offset, &fresh.exported));
    auto guard = notes.lock_to_add();
    Sent &sent = notes.sent.try_emplace(addr, Sent{block}).first->second;
    if (sent.exported.id == 0) std::swap(sent.exported, fresh.exported), sent.offset = fresh.offset;
    fresh.end_export();
    ++sent.uncounted;
    notes.blocks[addr].was_sent = true;
    couloir_range bytes;
    check(couloir_export_bytes(sent.exported, &bytes));
    return {static_cast<ptrdiff_t>(sent.offset), std::string(static_cast<char *>(bytes.addr), bytes.len)};
}

std::shared_ptr<void> receive_block(couloir_pool pool, const std::string &handle) {
    couloir_import imported;
    couloir_range range;
    check(couloir_torch_npu_import(pool, handle.data(), handle.size(), &imported));
    check(couloir_import_range(imported, &range));
    return {range.addr, [imported](void *) {
                if (!is_forked && is_npu_running()) complain_unless_ok(couloir_import_destroy(imported));
            }};
}

// A receiver that lets go after all takes its counter below 0, which torch_npu reads as a very large count.
void zero_cleared_counters() {
    std::lock_guard<Mutex> guard(notes.lock);
    for (auto entry = notes.cleared.begin(); entry != notes.cleared.end();) {
        auto &indices = entry->second;
        bool are_done = with_counters(entry->first, *std::max_element(indices.begin(), indices.end()), [&](auto *values) {
            auto zero = [&](uint64_t index) { return __atomic_exchange_n(values + index, 0, __ATOMIC_RELAXED) < 0; };
            indices.erase(std::remove_if(indices.begin(), indices.end(), zero), indices.end());
            return indices.empty();
        });
        entry = are_done ? notes.cleared.erase(entry) : std::next(entry);
    }
}

void count_sending(void *addr, Counter counter) {
    std::lock_guard<Mutex> guard(notes.lock);
    auto found = notes.sent.find(addr);
    if (found == notes.sent.end()) return;
    auto &counters = found->second.counters;
    // Looking only when the list must grow keeps the cost of a sending constant.
    if (counters.size() == counters.capacity())
        counters.erase(std::remove_if(counters.begin(), counters.end(), has_let_go), counters.end());
    counters.push_back(std::move(counter));
    --found->second.uncounted;
}

// Lets go for the receivers that have died. It reads a file for each sending, so a warm path does not call it.
void clear_abandoned_counters() {
    std::unique_lock<Mutex> guard(notes.lock);
    std::map<std::string, Claims> files;
    for (auto &[addr, sent] : notes.sent) {
        auto is_held = [&](const Counter &counter) {
            return !files.try_emplace(counter.file, counter.file).first->second.is_abandoned(counter.index);
        };
        auto abandoned = std::partition(sent.counters.begin(), sent.counters.end(), is_held);
        for (auto counter = abandoned; counter != sent.counters.end(); ++counter)
            if (!has_let_go(*counter)) notes.cleared[counter->file].push_back(counter->index);
        sent.counters.erase(abandoned, sent.counters.end());
    }
    guard.unlock();
    zero_cleared_counters();
}

// Has torch_npu free the tensors that it has kept for receivers that have since let go. Returns whether any went.
bool collect_sent() {
    if (is_launch_thread()) return false;  // Their events are destroyed through its queue.
    zero_cleared_counters();
    bool has_freed = false;
    for (const auto &name : caching::FreeNPUMemoryCallbacksRegistry()->Keys())
        if (auto callback = caching::FreeNPUMemoryCallbacksRegistry()->Create(name)) has_freed |= callback->Execute();
    return has_freed;
}

// Ends the exports that no receiver has any more.
void end_unused_exports() {
    clear_abandoned_counters();
    std::lock_guard<Mutex> guard(notes.lock);
    for (auto entry = notes.sent.begin(); entry != notes.sent.end();) {
        Sent &sent = entry->second;
        bool is_unused = sent.uncounted == 0 && std::all_of(sent.counters.begin(), sent.counters.end(), has_let_go);
        if (is_unused) sent.end_export();
        entry = is_unused ? notes.sent.erase(entry) : std::next(entry);
    }
}

bool has_receivers(couloir_pool pool) {
    std::lock_guard<Mutex> guard(notes.lock);
    auto is_here = [&](const auto &entry) { return entry.second.block.pool.id == pool.id; };
    return std::any_of(notes.sent.begin(), notes.sent.end(), is_here);
}

// Lets `pool` sleep in spite of its receivers. Call `end_forced_sleep` after the attempt.
void begin_forced_sleep(couloir_pool pool) {
    std::lock_guard<Mutex> guard(notes.lock);
    for (auto &[addr, sent] : notes.sent)
        if (sent.block.pool.id == pool.id) sent.end_export();
}

// A pool that has slept has none of the pages that its receivers map, so torch_npu can now free what they held.
// If it has not slept, they keep their claim.
void end_forced_sleep(couloir_pool pool, bool has_slept) {
    std::unique_lock<Mutex> guard(notes.lock);
    for (auto entry = notes.sent.begin(); entry != notes.sent.end();) {
        auto &[addr, sent] = *entry;
        const Block &block = sent.block;
        if (sent.exported.id != 0 || block.pool.id != pool.id) {
            ++entry;
        } else if (has_slept) {
            for (const Counter &counter : sent.counters) notes.cleared[counter.file].push_back(counter.index);
            entry = notes.sent.erase(entry);
        } else {
            // The pages have been exported before, so this makes no driver call.
            complain_unless_ok(couloir_torch_npu_export(pool, addr, block.size, &sent.offset, &sent.exported));
            ++entry;
        }
    }
    guard.unlock();
    collect_sent();
}

}  // namespace
