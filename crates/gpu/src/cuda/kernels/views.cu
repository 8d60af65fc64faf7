// How kernels access their operands: as rows and columns of any dtype, with 64-bit positions.

template <class N> INLINE N load(int dtype, const u8* bytes, i64 at) {
    switch (dtype) {
        case BOOL: return bytes[at] != 0;
        case U8: return bytes[at];
        case U16: return ((const u16*)bytes)[at];
        case U32: return ((const u32*)bytes)[at];
        case U64: return ((const u64*)bytes)[at];
        case I8: return ((const i8*)bytes)[at];
        case I16: return ((const i16*)bytes)[at];
        case I32: return ((const i32*)bytes)[at];
        case I64: return ((const i64*)bytes)[at];
        case F16: return cast<N>(from_f16(((const u16*)bytes)[at]));
        case BF16: return cast<N>(from_bf16(((const u16*)bytes)[at]));
        case F32: return cast<N>(((const f32*)bytes)[at]);
        case F64: return cast<N>(((const f64*)bytes)[at]);
        case F8E4M3FN: return cast<N>(E4M3::decode(bytes[at]));
        case F8E5M2: return cast<N>(E5M2::decode(bytes[at]));
        // A constant has its bits in place of a position.
        default: return is_float<N> ? N(__longlong_as_double(at)) : N(at);
    }
}

template <class N> INLINE void store(int dtype, u8* bytes, i64 at, N x, bool saturate) {
    switch (dtype) {
        case BOOL: bytes[at] = x != 0; break;
        case U8: bytes[at] = cast<u8>(x); break;
        case U16: ((u16*)bytes)[at] = cast<u16>(x); break;
        case U32: ((u32*)bytes)[at] = cast<u32>(x); break;
        case U64: ((u64*)bytes)[at] = cast<u64>(x); break;
        case I8: ((i8*)bytes)[at] = cast<i8>(x); break;
        case I16: ((i16*)bytes)[at] = cast<i16>(x); break;
        case I32: ((i32*)bytes)[at] = cast<i32>(x); break;
        case I64: ((i64*)bytes)[at] = cast<i64>(x); break;
        case F16: ((u16*)bytes)[at] = to_f16(odd(x)); break;
        case BF16: ((u16*)bytes)[at] = to_bf16(odd(x)); break;
        case F32: ((f32*)bytes)[at] = x; break;
        case F64: ((f64*)bytes)[at] = x; break;
        case F8E4M3FN: bytes[at] = E4M3::encode(odd(x), saturate); break;
        case F8E5M2: bytes[at] = E5M2::encode(odd(x), saturate); break;
    }
}

// A kernel that serves every dtype has one copy of each switch.
template <class N> __device__ __noinline__ N load_any(int dtype, const u8* bytes, i64 at) {
    return load<N>(dtype, bytes, at);
}

template <class N> __device__ __noinline__ void store_any(int dtype, u8* bytes, i64 at, N x, bool saturate) {
    store(dtype, bytes, at, x, saturate);
}

// Axes, innermost first.
template <int RANK> struct Walk {
    struct {
        u64 size;
        i64 stride;
    } axes[RANK];

    INLINE i64 at(u64 index) const {
        i64 position = 0;
#pragma unroll
        for (int axis = 0; axis < RANK - 1; axis++) {
            u64 rest = index / axes[axis].size;
            position += i64(index - rest * axes[axis].size) * axes[axis].stride;
            index = rest;
        }
        return position + i64(index) * axes[RANK - 1].stride;
    }

    __device__ __noinline__ i64 at_any(u64 index) const { return at(index); }
};

// DTYPE is ANY if the dtype is passed at launch. A DENSE row has consecutive elements. Views of block dtypes are
// read-only.
template <int DTYPE, int OUTER, int INNER, bool DENSE = false, u32 BLOCK_LENGTH = 1, u32 BLOCK_BYTES = 0> struct View {
    u8* bytes;
    i64 given_dtype;
    i64 offset;
    Walk<OUTER> outer;
    Walk<INNER> inner;

    INLINE int dtype() const { return DTYPE == ANY ? given_dtype : DTYPE; }
    INLINE bool present() const { return dtype() != ABSENT; }

    // A 64-bit division is dozens of instructions, and a copy at each use would take seconds to compile.
    template <int RANK> static INLINE i64 along(const Walk<RANK>& walk, i64 index) {
        if constexpr (DTYPE == ANY && RANK > 1) return walk.at_any(index);
        else return walk.at(index);
    }

    INLINE i64 row(i64 index) const { return offset + along(outer, index); }
    INLINE i64 place(i64 column) const { return DENSE ? column : along(inner, column); }

    // `start` is a row's position, and by default that of the only row.
    template <class N> INLINE N get(i64 start, i64 column) const {
        i64 at = start + place(column);
        if constexpr (BLOCK_LENGTH > 1) return cast<N>(decode<DTYPE>(bytes + u64(at) / BLOCK_LENGTH * BLOCK_BYTES, u64(at) % BLOCK_LENGTH));
        else if constexpr (DTYPE == ANY) return load_any<N>(dtype(), bytes, at);
        else return load<N>(DTYPE, bytes, at);
    }

    template <class N> INLINE void put(i64 start, i64 column, N x, bool saturate = false) const {
        if constexpr (DTYPE == ANY) store_any(dtype(), bytes, start + place(column), x, saturate);
        else store(DTYPE, bytes, start + place(column), x, saturate);
    }

    template <class N> INLINE N get(i64 column) const { return get<N>(offset, column); }
    template <class N> INLINE void put(i64 column, N x) const { put(offset, column, x); }
};
