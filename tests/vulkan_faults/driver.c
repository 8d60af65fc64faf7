// A Vulkan driver that hands every call to REAL_DRIVER, but can be made to fail, and logs what it is asked.
// tests/python/gpu/lavapipe.py lists its controls. The few types that it needs are from Vulkan's headers.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OUT_OF_DEVICE_MEMORY = -2, DEVICE_LOST = -4 };

typedef void* Lookup(void* owner, const char* name);
typedef struct { uint32_t before[40], shaderInt64; } Features;
typedef struct { int type; void* next; Features features; } Features2;
typedef struct { int type; const void* next; uint64_t size; } AllocateInfo;
typedef struct {
    int type; const void* next; uint32_t waits; const void *waited, *stages;
    uint32_t command_buffer_count; const void* command_buffers; uint32_t signals; const void* signalled;
} SubmitInfo;
typedef struct { uint64_t from, to, size; } BufferCopy;

// Whether a dispatch has been recorded since the last submission.
static _Atomic int has_dispatched;

static Lookup* real_vkGetDeviceProcAddr;
static int (*real_vkQueueSubmit)(void*, uint32_t, const void*, void*);
static void (*real_vkCmdDispatch)(void*, uint32_t, uint32_t, uint32_t);
static void (*real_vkCmdCopyBuffer)(void*, void*, void*, uint32_t, const BufferCopy*);
static int (*real_vkWaitSemaphores)(void*, const void*, uint64_t);
static int (*real_vkAllocateMemory)(void*, const AllocateInfo*, const void*, void**);
static void (*real_vkFreeMemory)(void*, void*, const void*);
static void (*real_vkGetPhysicalDeviceFeatures)(void*, Features*);
static void (*real_vkGetPhysicalDeviceFeatures2)(void*, Features2*);

static int is_injected(const char* fault) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("VULKAN_FAULTS"), fault);
    return access(path, F_OK) == 0;
}

static void note(const char* call, void* memory, uint64_t size) {
    char path[4096];
    snprintf(path, sizeof path, "%s/log", getenv("VULKAN_FAULTS"));
    FILE* log = fopen(path, "a");
    if (!log) abort();
    fprintf(log, "%s %p %llu\n", call, memory, (unsigned long long)size);
    fclose(log);
}

static int own_vkQueueSubmit(void* queue, uint32_t count, const void* submissions, void* fence) {
    note("vkQueueSubmit", NULL, 0);
    has_dispatched = 0;
    if (is_injected("dropped-submission") && count == 1) {
        SubmitInfo emptied = *(const SubmitInfo*)submissions;
        emptied.command_buffer_count = 0;
        return real_vkQueueSubmit(queue, 1, &emptied, fence);
    }
    return is_injected("lost-at-submit") ? DEVICE_LOST : real_vkQueueSubmit(queue, count, submissions, fence);
}

static void own_vkCmdDispatch(void* commands, uint32_t x, uint32_t y, uint32_t z) {
    has_dispatched = 1;
    if (!is_injected("dropped-passes")) real_vkCmdDispatch(commands, x, y, z);
}

// A submission's opening commands read from far into their buffer, and so are kept.
static void own_vkCmdCopyBuffer(void* commands, void* from, void* to, uint32_t count, const BufferCopy* copies) {
    if (!has_dispatched && copies->from == 0 && is_injected("dropped-uploads")) return;
    real_vkCmdCopyBuffer(commands, from, to, count, copies);
}

static int own_vkWaitSemaphores(void* device, const void* semaphores, uint64_t timeout) {
    int result = real_vkWaitSemaphores(device, semaphores, timeout);
    return is_injected("lost") ? DEVICE_LOST : result;
}

static int own_vkAllocateMemory(void* device, const AllocateInfo* info, const void* allocator, void** memory) {
    if (is_injected("full")) return OUT_OF_DEVICE_MEMORY;
    int result = real_vkAllocateMemory(device, info, allocator, memory);
    if (result == 0) note("vkAllocateMemory", *memory, info->size);
    return result;
}

static void own_vkFreeMemory(void* device, void* memory, const void* allocator) {
    note("vkFreeMemory", memory, 0);
    real_vkFreeMemory(device, memory, allocator);
}

static void own_vkGetPhysicalDeviceFeatures(void* adapter, Features* features) {
    real_vkGetPhysicalDeviceFeatures(adapter, features);
    if (is_injected("no-int64")) features->shaderInt64 = 0;
}

static void own_vkGetPhysicalDeviceFeatures2(void* adapter, Features2* features) {
    real_vkGetPhysicalDeviceFeatures2(adapter, features);
    if (is_injected("no-int64")) features->features.shaderInt64 = 0;
}

static Lookup own_vkGetDeviceProcAddr;

#define INTERCEPT(call) \
    if (found && strcmp(name, #call) == 0) return real_##call = found, own_##call

static void* intercepted(const char* name, void* found) {
    INTERCEPT(vkGetDeviceProcAddr);
    INTERCEPT(vkQueueSubmit);
    INTERCEPT(vkCmdDispatch);
    INTERCEPT(vkCmdCopyBuffer);
    INTERCEPT(vkWaitSemaphores);
    INTERCEPT(vkAllocateMemory);
    INTERCEPT(vkFreeMemory);
    INTERCEPT(vkGetPhysicalDeviceFeatures);
    INTERCEPT(vkGetPhysicalDeviceFeatures2);
    return found;
}

static void* own_vkGetDeviceProcAddr(void* device, const char* name) {
    return intercepted(name, real_vkGetDeviceProcAddr(device, name));
}

static void* real(const char* name) { return dlsym(dlopen(REAL_DRIVER, RTLD_NOW), name); }

void* vk_icdGetInstanceProcAddr(void* instance, const char* name) {
    return intercepted(name, ((Lookup*)real("vk_icdGetInstanceProcAddr"))(instance, name));
}

int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t* version) {
    return ((int (*)(uint32_t*))real("vk_icdNegotiateLoaderICDInterfaceVersion"))(version);
}
