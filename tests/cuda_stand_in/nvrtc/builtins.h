// CUDA's keywords and built-in functions, placed before every kernel's source.
//
// Like NVRTC, it includes no header and takes few global names, which leaves the rest to kernels.

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one at a time, so a module's .bss serves as its shared memory.
// `used` stops g++ from assuming that it starts as zeros.
#define __shared__ __attribute__((used)) static

// The driver changes these only when it changes fiber, so to one thread they are constants.
extern const stand_in::Index threadIdx, blockIdx, blockDim, gridDim;

#define STAND_IN_UNCHECKED __attribute__((no_sanitize("thread", "undefined"))) inline

inline void __syncthreads(int line = __builtin_LINE()) { stand_in::barrier(line); }

#define STAND_IN_SHUFFLE(name, kind, Value, Bits)                                                 \
    inline Value name(unsigned mask, Value value, int operand, int width = 32,                    \
                      int line = __builtin_LINE()) {                                              \
        Bits bits = stand_in::shuffle(stand_in::Shuffle::kind, mask,                              \
                                      __builtin_bit_cast(Bits, value), operand, width, line);     \
        return __builtin_bit_cast(Value, bits);                                                   \
    }
#define STAND_IN_SHUFFLES(Value, Bits)                                                            \
    STAND_IN_SHUFFLE(__shfl_sync, index, Value, Bits)                                             \
    STAND_IN_SHUFFLE(__shfl_xor_sync, butterfly, Value, Bits)                                     \
    STAND_IN_SHUFFLE(__shfl_up_sync, up, Value, Bits)
STAND_IN_SHUFFLES(int, unsigned)
STAND_IN_SHUFFLES(unsigned, unsigned)
STAND_IN_SHUFFLES(float, unsigned)
STAND_IN_SHUFFLES(long long, unsigned long long)
STAND_IN_SHUFFLES(unsigned long long, unsigned long long)
STAND_IN_SHUFFLES(double, unsigned long long)

// A fiber is never preempted, so plain accesses are atomic.
STAND_IN_UNCHECKED unsigned atomicAdd(unsigned* address, unsigned value) {
    stand_in::check_atomic(address, sizeof value);
    return (*address += value) - value;
}
inline int atomicAdd(int* address, int value) {
    return atomicAdd(reinterpret_cast<unsigned*>(address), unsigned(value));
}
STAND_IN_UNCHECKED unsigned long long atomicCAS(unsigned long long* address,
                                                unsigned long long expected,
                                                unsigned long long value) {
    stand_in::check_atomic(address, sizeof value);
    unsigned long long old = *address;
    if (old == expected) *address = value;
    return old;
}

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

// As in CUDA, mixed signs compare as unsigned, and mixed widths are ambiguous.
#define STAND_IN_MIN_MAX(Result, A, B)                                                            \
    inline Result min(A a, B b) { return (Result)a < (Result)b ? a : b; }                         \
    inline Result max(A a, B b) { return (Result)a > (Result)b ? a : b; }
#define STAND_IN_INTEGER(Signed)                                                                  \
    STAND_IN_MIN_MAX(Signed, Signed, Signed)                                                      \
    STAND_IN_MIN_MAX(unsigned Signed, unsigned Signed, unsigned Signed)                           \
    STAND_IN_MIN_MAX(unsigned Signed, Signed, unsigned Signed)                                    \
    STAND_IN_MIN_MAX(unsigned Signed, unsigned Signed, Signed)
STAND_IN_INTEGER(int)
STAND_IN_INTEGER(long)
STAND_IN_INTEGER(long long)

#define STAND_IN_UNARY(name)                                                                      \
    inline float name(float x) { return __builtin_##name##f(x); }                                 \
    inline double name(double x) { return __builtin_##name(x); }
STAND_IN_UNARY(sqrt)
STAND_IN_UNARY(exp)
STAND_IN_UNARY(expm1)
STAND_IN_UNARY(log)
STAND_IN_UNARY(log1p)
STAND_IN_UNARY(sin)
STAND_IN_UNARY(cos)
STAND_IN_UNARY(tanh)
STAND_IN_UNARY(erf)
STAND_IN_UNARY(erfc)
STAND_IN_UNARY(floor)
STAND_IN_UNARY(ceil)
STAND_IN_UNARY(trunc)
STAND_IN_UNARY(rint)
STAND_IN_UNARY(round)
STAND_IN_UNARY(fabs)

#define STAND_IN_BINARY(name)                                                                     \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); }                     \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
STAND_IN_BINARY(pow)
STAND_IN_BINARY(fmod)
STAND_IN_BINARY(copysign)

// PTX's min and max put -0 below +0, which C leaves open.
#define STAND_IN_REAL(Real, fused)                                                                \
    inline Real rsqrt(Real x) { return 1 / __builtin_sqrt(x); }                                   \
    inline Real fma(Real x, Real y, Real z) { return fused(x, y, z); }                            \
    inline bool isnan(Real x) { return __builtin_isnan(x); }                                      \
    inline bool isfinite(Real x) { return __builtin_isfinite(x); }                                \
    inline Real fmin(Real x, Real y) {                                                            \
        return y != y || x < y || (x == y && __builtin_signbit(x)) ? x : y;                       \
    }                                                                                             \
    inline Real fmax(Real x, Real y) {                                                            \
        return y != y || x > y || (x == y && __builtin_signbit(y)) ? x : y;                       \
    }
STAND_IN_REAL(float, __builtin_fmaf)
STAND_IN_REAL(double, __builtin_fma)

// The two PTX conversions. Both give the canonical NaN for any NaN.
namespace stand_in {
inline float widen_f16(unsigned short bits) {
    float value = __builtin_bit_cast(_Float16, bits);
    return value != value ? __uint_as_float(0x7fffffff) : value;
}
inline unsigned short narrow_f16(float value) {
    return value != value ? 0x7fff : __builtin_bit_cast(unsigned short, _Float16(value));
}
}  // namespace stand_in
