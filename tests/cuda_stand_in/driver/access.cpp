// Checks each load and store of a kernel: its bounds, its alignment, and races in shared memory.
//
// g++ inserts the calls, believing that they go to its thread and undefined-behaviour sanitizers.

#include <cstring>

#include "launch.h"

namespace stand_in {
namespace {

enum Kind { READ, WRITE, ATOMIC, KINDS };
const char* const KIND_NAMES[] = {"a read", "a write", "an atomic update"};

// Who has touched one byte of shared memory since the last barrier, in each way.
struct History {
    uint64_t epoch;
    uint16_t by[KINDS];
};
constexpr uint16_t NOBODY = 0xffff, SEVERAL = 0xfffe;

History histories[MAX_SHARED_BYTES];
uint64_t epoch;
Range local, shared, image;
const Heap* heap;

// Threads may write the same place if they write the same value. A store is announced before it
// happens, so the old value waits here to be compared.
struct {
    const void* address;
    size_t bytes;
    char before[MAX_SHARED_BYTES];
} overwrite;

void check_shared(uintptr_t address, size_t bytes, Kind kind) {
    if (kind != READ) settle_accesses();
    uint16_t self = threadIdx.x;
    bool overwrites = false;
    for (size_t offset = address - shared.start, end = offset + bytes; offset < end; offset++) {
        History& history = histories[offset];
        if (history.epoch != epoch) history = {epoch, {NOBODY, NOBODY, NOBODY}};
        for (Kind earlier : {READ, WRITE, ATOMIC}) {
            if (history.by[earlier] == NOBODY || history.by[earlier] == self) continue;
            if (earlier != kind)
                fault(CUDA_ERROR_LAUNCH_FAILED,
                      "a race in shared memory: %s follows %s by another thread, with no barrier",
                      KIND_NAMES[kind], KIND_NAMES[earlier]);
            overwrites = kind == WRITE;
        }
        uint16_t& by = history.by[kind];
        by = by == NOBODY || by == self ? self : SEVERAL;
    }
    if (!overwrites) return;
    overwrite.address = reinterpret_cast<const void*>(address);
    overwrite.bytes = bytes;
    memcpy(overwrite.before, overwrite.address, bytes);
}

__attribute__((noinline)) void check_elsewhere(const void* pointer, size_t bytes, Kind kind) {
    auto address = uintptr_t(pointer);
    if (shared.holds(address, bytes)) return check_shared(address, bytes, kind);
    if (bytes == 0 || (kind == READ && image.holds(address, bytes))) return;
    {
        std::lock_guard lock(state_mutex);
        if (is_pinned(pointer, bytes)) return;
    }
    fault(CUDA_ERROR_ILLEGAL_ADDRESS, "%s of %zu bytes at %p is outside every live allocation",
          KIND_NAMES[kind], bytes, pointer);
}

__attribute__((always_inline)) inline void check(const void* pointer, size_t bytes, Kind kind) {
    auto address = uintptr_t(pointer);
    if (address - local.start < local.bytes || heap->is_open(address, bytes)) return;
    check_elsewhere(pointer, bytes, kind);
}

// How the undefined-behaviour sanitizer begins its description of a place in the source.
struct Place {
    const char* file;
    unsigned line;
};

}  // namespace

void watch(const Launch& launch, Range local_memory) {
    local = local_memory;
    shared = launch.function.shared;
    image = launch.function.image;
    heap = launch.heap;
    overwrite.bytes = 0;
}

void forget_accesses() { epoch++; }

void settle_accesses() {
    if (overwrite.bytes == 0) return;
    if (memcmp(overwrite.before, overwrite.address, overwrite.bytes) != 0)
        fault(CUDA_ERROR_LAUNCH_FAILED,
              "a race in shared memory: two threads write different values, with no barrier");
    overwrite.bytes = 0;
}

void check_atomic(const void* address, unsigned long bytes) {
    if (uintptr_t(address) % bytes != 0)
        fault(CUDA_ERROR_MISALIGNED_ADDRESS, "a misaligned atomic update at %p", address);
    if (local.holds(uintptr_t(address), bytes))
        fault(CUDA_ERROR_ILLEGAL_ADDRESS, "an atomic update of a thread's own memory");
    check(address, bytes, ATOMIC);
}

extern "C" {

#define CHECK_ACCESSES_OF(bytes)                                                                  \
    void __tsan_read##bytes(void* address) { check(address, bytes, READ); }                       \
    void __tsan_write##bytes(void* address) { check(address, bytes, WRITE); }
CHECK_ACCESSES_OF(1)
CHECK_ACCESSES_OF(2)
CHECK_ACCESSES_OF(4)
CHECK_ACCESSES_OF(8)
CHECK_ACCESSES_OF(16)

void __tsan_read_range(void* address, size_t bytes) { check(address, bytes, READ); }
void __tsan_write_range(void* address, size_t bytes) { check(address, bytes, WRITE); }
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1_abort(const Place* place, void* address) {
    fault(CUDA_ERROR_MISALIGNED_ADDRESS, "a misaligned access at %p on line %u", address,
          place->line);
}

// A GPU would carry on, with an unspecified value.
void __ubsan_handle_divrem_overflow_abort(const Place* place, void*, void*) {
    fault(CUDA_ERROR_LAUNCH_FAILED, "an integer division by zero on line %u", place->line);
}

}  // extern "C"

}  // namespace stand_in
