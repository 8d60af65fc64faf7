// What cuBLASLt's descriptors hold, and the product that they describe.
#pragma once

#include <cublasLt.h>

#include "driver/context.h"

namespace stand_in {

// Column-major matrices. Sizes and strides count elements.
struct Layout {
    cudaDataType type;
    uint64_t rows, columns;
    int64_t leading;
    int32_t batches = 1;
    int64_t batch_stride = 0;
};

struct Operation {
    cublasComputeType_t compute;
    cudaDataType scale;
    int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
    uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    const void* bias = nullptr;
};

struct Preference {
    uint64_t workspace_bytes = 0;
    uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
    uint32_t alignments[4] = {256, 256, 256, 256};  // of A, B, C and D
};

struct Problem {
    Operation operation;
    Layout a, b, c, d;
};

// D = alpha op(A) op(B) + beta C + bias, where the bias has an element for each row.
struct Product : Problem {
    double alpha, beta;
    const void *a_data, *b_data, *c_data;
    void* d_data;
};

void multiply(const Product& product);

inline size_t element_bytes(cudaDataType type) {
    return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2;
}

inline cublasStatus_t status_of(CUresult result) {
    switch (result) {
        case CUDA_SUCCESS: return CUBLAS_STATUS_SUCCESS;
        case CUDA_ERROR_INVALID_VALUE: return CUBLAS_STATUS_INVALID_VALUE;
        case CUDA_ERROR_NOT_SUPPORTED: return CUBLAS_STATUS_NOT_SUPPORTED;
        case CUDA_ERROR_INVALID_CONTEXT: return CUBLAS_STATUS_NOT_INITIALIZED;
        default: return CUBLAS_STATUS_EXECUTION_FAILED;
    }
}

// Each is a violation unless the handle is live. The caller holds `state_mutex`.
Layout& contents(cublasLtMatrixLayout_t handle);
Operation& contents(cublasLtMatmulDesc_t handle);
Preference& contents(cublasLtMatmulPreference_t handle);

}  // namespace stand_in
