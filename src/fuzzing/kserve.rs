//! Reads the tensors of a KServe request.

use bytes::Bytes;
use tenside_core::error::Result;

use super::expect_no_bug;
use crate::proto::inference::ModelInferRequest;
use crate::server::grpc::decode_within;
use crate::server::kserve::{join_strings, read_inputs, split_strings};
use crate::wire::read_tensor;

const MAX_WEIGHT: usize = 1 << 20;

/// Takes a `ModelInferRequest`'s bytes.
pub fn read_kserve_request(bytes: &[u8]) {
    expect_no_bug(read(Bytes::copy_from_slice(bytes)));
}

fn read(bytes: Bytes) -> Result<()> {
    let (request, ()) = decode_within::<ModelInferRequest, _>(bytes, MAX_WEIGHT, |_| Ok(()))?;
    request.raw_input_contents.iter().for_each(check_framing);
    for tensor in read_inputs(request.inputs, request.raw_input_contents)?.into_values() {
        read_tensor(tensor)?;
    }
    Ok(())
}

/// Whatever splits into strings joins into the same bytes.
fn check_framing(raw: &Bytes) {
    for strings in (0..8).filter_map(|count| split_strings(raw, count).ok()) {
        let mut joined = Vec::new();
        join_strings(&strings, |piece| joined.extend_from_slice(piece));
        assert_eq!(joined, *raw);
    }
}
