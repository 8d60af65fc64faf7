//! The outputs of a sort.

use tenside_core::kernel::Sort;

use crate::operands::flat::Writer;
use crate::runtime::context::Context;

pub(super) struct SortOutputs<'a> {
    pub(super) values: Option<Writer<'a>>,
    pub(super) indices: Option<Writer<'a>>,
}

impl<'a> SortOutputs<'a> {
    pub(super) fn new(cx: &Context<'a>, sort: &Sort) -> Self {
        if let (Some(values), Some(indices)) = (&sort.values, &sort.indices) {
            // In one buffer, a thread's values could land on another thread's indices.
            assert!(values.slot != indices.slot, "two outputs share a slot");
        }
        Self {
            values: sort.values.as_ref().map(|values| cx.writer(values)),
            indices: sort.indices.as_ref().map(|indices| cx.writer(indices)),
        }
    }
}
