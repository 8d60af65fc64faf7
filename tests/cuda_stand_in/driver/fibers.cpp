// Runs a kernel with one fiber for each CUDA thread, switching only at barriers and shuffles.
//
// Blocks run in turn. Within one, each warp runs up to the next barrier before another begins.

#include <sys/mman.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "launch.h"

stand_in::Index threadIdx, blockIdx, blockDim, gridDim;

namespace stand_in {
namespace {

constexpr unsigned WARP = 32;
constexpr size_t STACK_BYTES = 256 << 10;

struct Registers {
    void *rsp, *rbp, *rip;
};

// Inline, and with no call or return, so that the CPU's prediction of returns stays right.
__attribute__((always_inline)) inline void switch_fiber(Registers* from, Registers* to) {
    asm volatile(
        "lea 1f(%%rip), %%rax\n"
        "mov %%rsp, (%0)\n mov %%rbp, 8(%0)\n mov %%rax, 16(%0)\n"
        "mov (%1), %%rsp\n mov 8(%1), %%rbp\n jmp *16(%1)\n"
        "1:"
        : "+D"(from), "+S"(to)
        :
        : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
          "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
          "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}

enum class State { exited, at_barrier, at_shuffle };

struct Thread {
    Registers registers;
    State state;
    int line;  // where it waits, or 0 once it has exited
    unsigned source_lane;
    unsigned long long offered, received;
};

Thread threads[MAX_THREADS];
Registers scheduler;
const Launch* launch;
char* local_memory;  // a stack for each thread, then the arguments
CUresult fault_result;
char fault_message[512];

char* arguments() { return local_memory + MAX_THREADS * STACK_BYTES; }

void reserve_local_memory() {
    local_memory = reserve_address_space(MAX_THREADS * STACK_BYTES + MAX_ARGUMENT_BYTES);
    for (unsigned thread = 0; thread < MAX_THREADS; thread++)
        mprotect(local_memory + thread * STACK_BYTES, 4096, PROT_NONE);
}

// A thread that exits without ever having waited hands its fiber to the next lane, so most kernels
// switch once for each warp.
void fiber_main() {
    for (;; threadIdx.x++) {
        Thread& thread = threads[threadIdx.x];
        thread.state = State::exited;
        launch->function.kernel->run_thread(arguments());
        settle_accesses();
        bool waited = thread.state != State::exited;
        thread.state = State::exited;
        thread.line = 0;
        unsigned next = threadIdx.x + 1;
        if (waited || next % WARP == 0 || next == blockDim.x)
            switch_fiber(&thread.registers, &scheduler);
    }
}

__attribute__((always_inline)) inline void wait(State state, int line) {
    settle_accesses();
    Thread& thread = threads[threadIdx.x];
    thread.state = state;
    thread.line = line;
    switch_fiber(&thread.registers, &scheduler);
}

[[noreturn]] void report(CUresult result, unsigned thread, const char* message) {
    const Kernel& kernel = *launch->function.kernel;
    violation(result, "%s, block %u, thread %u: %s (%s)", kernel.name, blockIdx.x, thread, message,
              kernel.source_path);
}

__attribute__((always_inline)) inline void resume(unsigned thread) {
    threadIdx.x = thread;
    switch_fiber(&scheduler, &threads[thread].registers);
    if (fault_result) report(fault_result, threadIdx.x, fault_message);
}

void start_warp(unsigned first, unsigned end) {
    for (unsigned thread = first; thread < end; thread = threadIdx.x + 1) {
        // The tops are staggered to spread them over the cache, and aligned as after a call.
        char* top = local_memory + (thread + 1) * STACK_BYTES - thread % 64 * 320 - 8;
        threads[thread].registers = {top, nullptr, reinterpret_cast<void*>(fiber_main)};
        resume(thread);
    }
}

// Gives the state of these threads, which must all have stopped in the same place.
State converged(unsigned first, unsigned end) {
    auto place = [](const Thread& thread) -> std::string {
        if (thread.state == State::exited) return "has exited";
        return (thread.state == State::at_barrier ? "is at the barrier" : "is at the shuffle") +
               (" on line " + std::to_string(thread.line));
    };
    const Thread& leader = threads[first];
    for (unsigned other = first + 1; other < end; other++) {
        if (threads[other].state == leader.state && threads[other].line == leader.line) continue;
        std::string message = "divergence: it " + place(threads[other]) + ", but thread " +
                              std::to_string(first) + " " + place(leader);
        report(CUDA_ERROR_LAUNCH_FAILED, other, message.c_str());
    }
    return leader.state;
}

void run_shuffles(unsigned first, unsigned end) {
    while (converged(first, end) == State::at_shuffle) {
        if (end - first != WARP)
            report(CUDA_ERROR_LAUNCH_FAILED, first, "a shuffle in a partial warp");
        for (unsigned thread = first; thread < end; thread++)
            threads[thread].received = threads[first + threads[thread].source_lane].offered;
        for (unsigned thread = first; thread < end; thread++) resume(thread);
    }
}

void run_block() {
    Range shared = launch->function.shared;
    if (shared.bytes) memset(reinterpret_cast<void*>(shared.start), POISON, shared.bytes);
    bool started = false;
    do {
        forget_accesses();
        for (unsigned first = 0; first < blockDim.x; first += WARP) {
            unsigned end = std::min(first + WARP, blockDim.x);
            if (started) {
                for (unsigned thread = first; thread < end; thread++) resume(thread);
            } else {
                start_warp(first, end);
            }
            run_shuffles(first, end);
        }
        started = true;
    } while (converged(0, blockDim.x) == State::at_barrier);
}

}  // namespace

void run(const Launch& next) {
    if (!local_memory) reserve_local_memory();
    launch = &next;
    fault_result = CUDA_SUCCESS;
    memcpy(arguments(), next.arguments.data(), next.arguments.size());
    watch(next, {uintptr_t(local_memory), MAX_THREADS * STACK_BYTES + next.arguments.size()});
    gridDim = {next.blocks, 1, 1};
    blockDim = {next.threads, 1, 1};
    // Last block first, which upsets a kernel that counts on their order.
    for (blockIdx.x = next.blocks; blockIdx.x-- > 0;) run_block();
}

void fault(CUresult result, const char* format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(fault_message, sizeof fault_message, format, values);
    va_end(values);
    fault_result = result;
    switch_fiber(&threads[threadIdx.x].registers, &scheduler);
    abort();
}

void barrier(int line) { wait(State::at_barrier, line); }

unsigned long long shuffle(Shuffle kind, unsigned mask, unsigned long long bits, int operand,
                           int width, int line) {
    if (mask != 0xffffffff || width < 1 || width > int(WARP) || (width & (width - 1)))
        fault(CUDA_ERROR_LAUNCH_FAILED, "the shuffle on line %d has mask %#x and width %d", line,
              mask, width);
    int lane = threadIdx.x % WARP, group = lane & -width, source = lane;
    operand &= WARP - 1;
    if (kind == Shuffle::index) source = group + operand % width;
    if (kind == Shuffle::up && lane - operand >= group) source = lane - operand;
    // A lane may read an earlier group, but not a later one.
    if (kind == Shuffle::butterfly && (lane ^ operand) < group + width) source = lane ^ operand;

    Thread& thread = threads[threadIdx.x];
    thread.offered = bits;
    thread.source_lane = source;
    wait(State::at_shuffle, line);
    return thread.received;
}

}  // namespace stand_in
