// Creates, changes and destroys cuBLASLt's descriptors.

#include <cstring>

#include "problem.h"

using namespace stand_in;

namespace {

template <class Contents>
std::set<void*>& live() {
    static auto& handles = *new std::set<void*>;
    return handles;
}

template <class Contents>
Contents& find(void* handle) {
    if (!live<Contents>().count(handle))
        violation(CUDA_ERROR_INVALID_VALUE, "cuBLASLt: %p is no live descriptor of the right kind",
                  handle);
    return *static_cast<Contents*>(handle);
}

template <class Body>
cublasStatus_t locked(Body body) {
    std::lock_guard lock(state_mutex);
    return status_of(attempt(body));
}

template <class Handle, class Contents>
cublasStatus_t create(Handle* handle, const Contents& initial) {
    return locked([&] {
        *handle = reinterpret_cast<Handle>(new Contents(initial));
        live<Contents>().insert(*handle);
    });
}

template <class Contents>
cublasStatus_t destroy(void* handle) {
    return locked([&] {
        Contents* contents = &find<Contents>(handle);
        live<Contents>().erase(handle);
        delete contents;
    });
}

// The value of an attribute. Each field has the type that NVIDIA documents for it.
struct Setting {
    const char* call;
    int attribute;
    const void* value;
    size_t bytes;

    template <class Field>
    void into(Field& field) const {
        if (!value || bytes != sizeof field)
            violation(CUDA_ERROR_INVALID_VALUE, "%s: attribute %d takes %zu bytes, not %zu", call,
                      attribute, sizeof field, value ? bytes : 0);
        memcpy(&field, value, bytes);
    }

    [[noreturn]] void refuse() const {
        violation(CUDA_ERROR_NOT_SUPPORTED, "%s: attribute %d is not modelled", call, attribute);
    }
};

}  // namespace

Layout& stand_in::contents(cublasLtMatrixLayout_t handle) { return find<Layout>(handle); }
Operation& stand_in::contents(cublasLtMatmulDesc_t handle) { return find<Operation>(handle); }
Preference& stand_in::contents(cublasLtMatmulPreference_t handle) {
    return find<Preference>(handle);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* handle, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
    return create(handle, Layout{type, rows, columns, leading});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
    return destroy<Layout>(handle);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t bytes) {
    Setting setting{__func__, attribute, value, bytes};
    return locked([&] {
        Layout& layout = contents(handle);
        switch (attribute) {
            case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return setting.into(layout.batches);
            case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET:
                return setting.into(layout.batch_stride);
            default: setting.refuse();
        }
    });
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* handle, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
    return create(handle, Operation{compute, scale});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) {
    return destroy<Operation>(handle);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
    Setting setting{__func__, attribute, value, bytes};
    return locked([&] {
        Operation& operation = contents(handle);
        switch (attribute) {
            case CUBLASLT_MATMUL_DESC_TRANSA: return setting.into(operation.transpose_a);
            case CUBLASLT_MATMUL_DESC_TRANSB: return setting.into(operation.transpose_b);
            case CUBLASLT_MATMUL_DESC_EPILOGUE: return setting.into(operation.epilogue);
            case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return setting.into(operation.bias);
            default: setting.refuse();
        }
    });
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* handle) {
    return create(handle, Preference{});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) {
    return destroy<Preference>(handle);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
    Setting setting{__func__, attribute, value, bytes};
    return locked([&] {
        auto& [workspace_bytes, reductions, alignments] = contents(handle);
        switch (attribute) {
            case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return setting.into(workspace_bytes);
            case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return setting.into(reductions);
            case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return setting.into(alignments[0]);
            case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return setting.into(alignments[1]);
            case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return setting.into(alignments[2]);
            case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return setting.into(alignments[3]);
            default: setting.refuse();
        }
    });
}
