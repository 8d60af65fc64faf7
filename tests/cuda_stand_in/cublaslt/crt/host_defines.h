// The few macros that cublasLt.h needs from a header which only the compiler's wheel has.
#pragma once

#define __host__
#define __device__
#define __device_builtin__
#define __builtin_align__(bytes) __attribute__((aligned(bytes)))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define CUDARTAPI

// cublasLt.h only points to these types, so their headers are left out.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
struct __half;
struct __nv_bfloat16;
