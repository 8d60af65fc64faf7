// One device's memory, and the record of which bytes may be touched.
//
// An allocation has two lives. For the host it lasts from `allocate` to `free`. For the device it
// lasts from `open` to `close`, which happen when the stream reaches those calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>

namespace stand_in {

// Fresh memory holds this byte, which makes a NaN of every float type.
constexpr int POISON = 0xff;

// Zeroed address space that takes memory only where it is touched.
char* reserve_address_space(size_t bytes);

class Heap {
public:
    explicit Heap(size_t capacity);

    // The host's side, under `state_mutex`.
    uintptr_t allocate(size_t bytes);  // 0 when out of memory
    size_t free(uintptr_t address);    // its size, or 0 if no allocation starts there
    void recycle(uintptr_t address, size_t bytes);
    void trim(size_t keep);
    size_t available() const { return capacity - pooled; }
    // A violation unless the range lies within one allocation.
    void require_allocated(const char* what, uintptr_t address, size_t bytes) const;

    // The device's side, in queued work.
    void open(uintptr_t address, size_t bytes);
    void close(uintptr_t address, size_t bytes);
    void require_open(const char* what, uintptr_t address, size_t bytes) const;
    bool is_open(uintptr_t address, size_t bytes) const {
        size_t offset = address - base;
        if (offset >= span || bytes > span - offset) return false;
        size_t last = offset + bytes - 1;
        for (size_t granule = offset / GRANULE; granule < last / GRANULE; granule++)
            if (open_bytes[granule] != GRANULE) return false;
        return last % GRANULE < open_bytes[last / GRANULE];
    }

    const size_t capacity;
    size_t release_threshold = 0;

private:
    // The alignment that CUDA promises.
    static constexpr size_t GRANULE = 256;
    static size_t footprint(size_t bytes);

    const size_t span;
    const uintptr_t base;
    uint16_t* const open_bytes;  // for each granule, how many of its first bytes are open
    size_t frontier = GRANULE;   // the offset past every block so far
    size_t used = 0, pooled = 0;
    std::map<uintptr_t, size_t> allocations;
    std::map<size_t, std::deque<uintptr_t>> spare;  // by footprint, oldest first
};

}  // namespace stand_in
