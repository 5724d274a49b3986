// The counters that torch_npu keeps in shared memory, one for each sending of a tensor. The receiver lowers it when it lets go.
//
// A receiver that is killed lowers nothing. So it first claims its counter: it locks a byte that lies past the counters in
// their file, and sets it. A byte that is set and not locked is that of a receiver that has died.
#pragma once

#include <ATen/MapAllocator.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

struct Counter {
    std::string file;
    uint64_t index;
};

// Maps the counters up to `last`, and returns what `are_done` says of them.
template <typename AreDone>
bool with_counters(const std::string &file, uint64_t last, AreDone are_done) {
    try {
        int flags = at::ALLOCATOR_MAPPED_SHAREDMEM | at::ALLOCATOR_MAPPED_NOCREATE;
        auto mapped = at::RefcountedMapAllocator::makeDataPtr(file.c_str(), flags, 8 * (last + 1), nullptr);
        return are_done(static_cast<volatile int64_t *>(mapped.get()));
    } catch (const c10::Error &) {
        // The file goes when all of its counters have. Any other failure says nothing of them.
        return access(("/dev/shm" + file).c_str(), F_OK) != 0 && errno == ENOENT;
    }
}

bool has_let_go(const Counter &counter) {
    return with_counters(counter.file, counter.index, [&](auto *values) { return values[counter.index] <= 0; });
}

// The claims in one file. The locks are the open file's and not the process's, which would lose them whenever torch closed it.
class Claims {
public:
    explicit Claims(const std::string &file) : descriptor(open(("/dev/shm" + file).c_str(), O_RDWR | O_CLOEXEC)) {}

    Claims(const Claims &) = delete;

    ~Claims() {
        if (descriptor >= 0) close(descriptor);
    }

    // It lasts as long as this object. If it fails, a death goes unnoticed, as it does with torch_npu's own allocator.
    bool claim(uint64_t index) {
        struct flock lock = lock_of(index, F_RDLCK);
        return fcntl(descriptor, F_OFD_SETLK, &lock) == 0 && pwrite(descriptor, "\1", 1, lock.l_start) == 1;
    }

    bool is_abandoned(uint64_t index) const {
        struct flock lock = lock_of(index, F_WRLCK);
        char is_set = 0;
        return pread(descriptor, &is_set, 1, lock.l_start) == 1 && is_set && fcntl(descriptor, F_OFD_GETLK, &lock) == 0 &&
               lock.l_type == F_UNLCK;
    }

private:
    static struct flock lock_of(uint64_t index, short type) {
        constexpr off_t PAST_THE_COUNTERS = 1 << 30;  // The gap takes no memory.
        struct flock lock {};
        lock.l_type = type, lock.l_whence = SEEK_SET, lock.l_start = PAST_THE_COUNTERS + index, lock.l_len = 1;
        return lock;
    }

    const int descriptor;
};

// What this process has claimed as a receiver.
class Receipts {
public:
    void add(const Counter &counter) {
        std::lock_guard<std::mutex> guard(lock);
        if (files.count(counter.file) == 0) close_finished_files();
        File &file = files.try_emplace(counter.file, counter.file).first->second;
        if (file.claims.claim(counter.index)) file.indices.push_back(counter.index);
    }

private:
    struct File {
        explicit File(const std::string &name) : claims(name) {}

        Claims claims;
        std::vector<uint64_t> indices;
    };

    void close_finished_files() {
        for (auto entry = files.begin(); entry != files.end();) {
            auto &indices = entry->second.indices;
            auto are_let_go = [&](auto *values) {
                return std::all_of(indices.begin(), indices.end(), [&](uint64_t index) { return values[index] <= 0; });
            };
            bool is_finished = indices.empty() || with_counters(entry->first, *std::max_element(indices.begin(), indices.end()), are_let_go);
            entry = is_finished ? files.erase(entry) : std::next(entry);
        }
    }

    std::mutex lock;
    std::map<std::string, File> files;
};

Receipts &receipts = *new Receipts;

}  // namespace
