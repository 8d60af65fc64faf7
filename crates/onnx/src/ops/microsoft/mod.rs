//! The ops of `com.microsoft` that ONNX Runtime's optimiser and quantiser write. Where their schemas
//! are silent, they follow its CPU kernels.

pub(super) mod attention;
pub(super) mod block_weights;
pub(super) mod fused;
pub(super) mod group_query;
pub(super) mod layer_norm;
pub(super) mod qlinear;
