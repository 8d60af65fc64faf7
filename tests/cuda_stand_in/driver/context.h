// Contexts, streams, and the way in which every call reports a broken rule.
#pragma once

#include <cuda.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <set>

#include "heap.h"

// A device and its primary context.
struct CUctx_st {
    explicit CUctx_st(size_t capacity) : heap(capacity) {}

    stand_in::Heap heap;
    std::atomic<CUresult> sticky{CUDA_SUCCESS};
    std::set<CUstream> streams;
    std::set<CUevent> events;
    std::set<CUmodule> modules;
};

namespace stand_in {

// Guards all bookkeeping. Queued work runs without it, so a long kernel delays no other call.
extern std::mutex state_mutex;

// Thrown to end a call, or a piece of queued work, with this result.
struct Failure {
    CUresult result;
};

// Prints the message, makes `result` stick to this thread's context, and throws it.
[[noreturn]] __attribute__((format(printf, 2, 3)))
void violation(CUresult result, const char* format, ...);

template <class Body>
CUresult attempt(Body body) {
    try {
        body();
        return CUDA_SUCCESS;
    } catch (const Failure& failure) {
        return failure.result;
    }
}

// This thread's context. Throws if there is none, or if it has failed.
CUctx_st& current_context(const char* call);
// The context of a device, whose default pool has the same handle.
CUctx_st& device_context(CUdevice device);

// Runs the body of a call that needs a current context, holding `state_mutex`.
template <class Body>
CUresult in_context(const char* call, Body body) {
    return attempt([&] {
        std::lock_guard lock(state_mutex);
        body(current_context(call));
    });
}

template <class Handle>
void require_owned(const char* call, const std::set<Handle>& owned, Handle handle,
                   const char* kind) {
    if (!owned.count(handle))
        violation(CUDA_ERROR_INVALID_HANDLE, "%s: %p is no %s of the current context", call,
                  static_cast<void*>(handle), kind);
}

// Queues work, which runs only once something waits for it. The caller holds `state_mutex`.
void enqueue(const char* call, CUstream stream, std::function<void()> work);

// Whether the range lies in one block from cuMemHostAlloc. The caller holds `state_mutex`.
bool is_pinned(const void* address, size_t bytes);

}  // namespace stand_in
