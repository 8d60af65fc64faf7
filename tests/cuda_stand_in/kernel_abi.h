// What a compiled kernel and the driver know of each other. Kernels see this, so it has no includes.

namespace stand_in {

struct Index {
    unsigned x, y, z;
};

// Each module exports one of these as `stand_in_kernel`.
struct Kernel {
    const char* name;
    const char* source_path;
    void (*run_thread)(const void* arguments);
    unsigned long argument_bytes;
    unsigned max_threads;
};

// A "cubin" is this, then the path of a shared object, then a zero byte.
constexpr char CUBIN_PREFIX[] = "stand-in cubin ";

enum class Shuffle { index, butterfly, up };

// `line` tells one barrier or shuffle of the source from another.
void barrier(int line);
unsigned long long shuffle(Shuffle kind, unsigned mask, unsigned long long bits, int operand,
                           int width, int line);
void check_atomic(const void* address, unsigned long bytes);

}  // namespace stand_in
