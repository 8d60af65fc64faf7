// The calls that allocate, free, copy and fill memory.

#include <cstring>

#include "context.h"
#include "controls.h"

using namespace stand_in;

namespace {

auto& pinned = *new std::map<uintptr_t, size_t>;
auto& pools = *new std::set<CUmemoryPool>;

void* host_view(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

template <class Body>
CUresult on_pool(const char* call, CUmemoryPool pool, Body body) {
    return attempt([&] {
        std::lock_guard lock(state_mutex);
        if (!pools.count(pool)) violation(CUDA_ERROR_INVALID_VALUE, "%s: not a pool", call);
        auto& context = *reinterpret_cast<CUcontext>(pool);
        if (CUresult result = context.sticky) throw Failure{result};
        body(context.heap);
    });
}

// Queues work on a range, which must be allocated both now and when the stream reaches it.
template <class Work>
void enqueue_on_range(const char* call, Heap& heap, CUdeviceptr address, size_t bytes,
                      CUstream stream, Work work) {
    if (bytes != 0) heap.require_allocated(call, address, bytes);
    enqueue(call, stream, [=, &heap] {
        heap.require_open(call, address, bytes);
        work();
    });
}

void require_pinned(const char* call, const void* address, size_t bytes) {
    if (bytes != 0 && !is_pinned(address, bytes))
        violation(CUDA_ERROR_INVALID_VALUE, "%s: %zu bytes at %p are not within pinned memory",
                  call, bytes, address);
}

}  // namespace

bool stand_in::is_pinned(const void* address, size_t bytes) {
    auto after = pinned.upper_bound(uintptr_t(address));
    if (after == pinned.begin()) return false;
    auto [start, size] = *std::prev(after);
    size_t offset = uintptr_t(address) - start;
    return offset < size && bytes <= size - offset;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    return in_context(__func__, [&](CUctx_st& context) {
        *free = context.heap.available();
        *total = context.heap.capacity;
    });
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
    return attempt([&] {
        std::lock_guard lock(state_mutex);
        pools.insert(*pool = reinterpret_cast<CUmemoryPool>(&device_context(device)));
    });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
    return on_pool(__func__, pool, [&](Heap& heap) {
        if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
            violation(CUDA_ERROR_NOT_SUPPORTED, "pool attribute %d is not modelled", attribute);
        heap.release_threshold = *static_cast<cuuint64_t*>(value);
    });
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep) {
    log_call(__func__, std::to_string(keep));
    return on_pool(__func__, pool, [&](Heap& heap) { heap.trim(keep); });
}

CUresult cuMemAllocAsync(CUdeviceptr* pointer, size_t bytes, CUstream stream) {
    const char* call = __func__;
    log_call(call, std::to_string(bytes));
    return in_context(call, [&](CUctx_st& context) {
        if (bytes == 0) violation(CUDA_ERROR_INVALID_VALUE, "%s: a size of zero", call);
        uintptr_t address = context.heap.allocate(bytes);
        if (!address) throw Failure{CUDA_ERROR_OUT_OF_MEMORY};
        enqueue(call, stream, [=, &context] { context.heap.open(address, bytes); });
        *pointer = address;
    });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    const char* call = __func__;
    return in_context(call, [&](CUctx_st& context) {
        Heap& heap = context.heap;
        size_t bytes = heap.free(address);
        log_call(call, std::to_string(bytes));
        if (bytes == 0)
            violation(CUDA_ERROR_INVALID_VALUE,
                      "%s: %#llx was freed already, or never allocated on this device", call,
                      address);
        enqueue(call, stream, [=, &heap] {
            heap.require_open(call, address, 1);
            heap.close(address, bytes);
            std::lock_guard lock(state_mutex);
            heap.recycle(address, bytes);
        });
    });
}

// With unified addressing, pinned memory serves every context whatever its flags.
CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned flags) {
    return in_context(__func__, [&](CUctx_st&) {
        constexpr unsigned KNOWN =
            CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
        if (bytes == 0 || flags & ~KNOWN)
            violation(CUDA_ERROR_INVALID_VALUE, "cuMemHostAlloc: %zu bytes, flags %#x", bytes,
                      flags);
        *pointer = memset(reserve_address_space(bytes), POISON, bytes);
        pinned[uintptr_t(*pointer)] = bytes;
    });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    const char* call = __func__;
    return in_context(call, [&](CUctx_st& context) {
        require_pinned(call, from, bytes);
        enqueue_on_range(call, context.heap, to, bytes, stream,
                         [=] { memcpy(host_view(to), from, bytes); });
    });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    const char* call = __func__;
    return in_context(call, [&](CUctx_st& context) {
        require_pinned(call, to, bytes);
        enqueue_on_range(call, context.heap, from, bytes, stream,
                         [=] { memcpy(to, host_view(from), bytes); });
    });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    const char* call = __func__;
    return in_context(call, [&](CUctx_st& context) {
        enqueue_on_range(call, context.heap, to, bytes, stream,
                         [=] { memset(host_view(to), value, bytes); });
    });
}
