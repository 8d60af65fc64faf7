//! Copies, compares and looks up strings.

pub(super) mod operands;

use std::collections::HashSet;

use tenside_core::error::Result;
use tenside_core::kernel::{EqualStrings, FindStrings, JoinStrings, Operand, PickStrings, Walk};
use tenside_core::strings::{Strings, buffer_len};
use tenside_core::tensor::Layout;

use self::operands::{charge, copy_string, read_strings, whole_output, write_strings};
use crate::runtime::context::Context;

/// How many strings a tile tests.
const TILE_STRINGS: usize = 4096;
/// Reading a string of this size takes long enough to check for a cancel after it.
const LONG_STRING_BYTES: usize = 4 << 10;

pub(crate) fn join(cx: &Context<'_>, kernel: &JoinStrings) -> Result<()> {
    let inputs = kernel.inputs.iter().map(|input| read_strings(cx, input));
    copy(cx, inputs.zip(&kernel.places), &kernel.output)
}

pub(crate) fn pick(cx: &Context<'_>, kernel: &PickStrings) -> Result<()> {
    let buffer = cx.source(&kernel.table).all();
    let spans = cx.source(&kernel.spans).all();
    let picked = Strings::with_spans(buffer, spans, &kernel.spans.layout);
    let only_part = (picked, &kernel.output.layout);
    copy(cx, [only_part].into_iter(), &kernel.output)
}

/// Each part has its place in the output.
fn copy<'a>(
    cx: &Context<'_>,
    parts: impl Iterator<Item = (Strings<'a>, &'a Layout)> + Clone,
    output: &Operand,
) -> Result<()> {
    buffer_len(output.count(), 0)?;
    let mut total_len = 0usize;
    for (strings, _) in parts.clone() {
        for index in 0..strings.count() {
            cx.check_cancel_sometimes(index)?;
            total_len += strings.range(index).len();
        }
    }
    write_strings(cx, output.count(), total_len, |writer| {
        for (strings, place) in parts {
            let place = Walk::new(place);
            for (index, string) in strings.iter().enumerate() {
                cx.check_cancel_sometimes(index)?;
                copy_string(
                    cx,
                    string,
                    writer.place(place.position(index), string.len()),
                )?;
            }
        }
        Ok(())
    })
}

pub(crate) fn equal(cx: &Context<'_>, kernel: &EqualStrings) -> Result<()> {
    let others = read_strings(cx, &kernel.b);
    test_each(cx, &kernel.a, &kernel.output, |index, string| {
        (string == others.get(index)) != kernel.is_negated
    })
}

pub(crate) fn find(cx: &Context<'_>, kernel: &FindStrings) -> Result<()> {
    let members = read_strings(cx, &kernel.members);
    // A hash table has up to 16 slots for 7 entries, each with a control byte.
    let _table = charge::<[&[u8]; 3]>(cx, members.count())?;
    let mut set = HashSet::with_capacity(members.count());
    for (index, member) in members.iter().enumerate() {
        check_cancel_after(cx, index, member)?;
        set.insert(member);
    }
    test_each(cx, &kernel.input, &kernel.output, |_, string| {
        set.contains(string)
    })
}

/// Fills a contiguous bool output with a test of each string and its index.
fn test_each(
    cx: &Context<'_>,
    input: &Operand,
    output: &Operand,
    test: impl Fn(usize, &[u8]) -> bool + Sync,
) -> Result<()> {
    let strings = read_strings(cx, input);
    // SAFETY: this is the only access to the output.
    let output = unsafe { whole_output::<u8>(cx, output) };
    let fill = |(): &mut (), tile: usize, results: &mut [u8]| {
        for (result, index) in results.iter_mut().zip(tile * TILE_STRINGS..) {
            let string = strings.get(index);
            *result = test(index, string).into();
            check_cancel_after(cx, index, string)?;
        }
        Ok(())
    };
    cx.chunks_with(output, TILE_STRINGS, || Ok(()), fill)
}

fn check_cancel_after(cx: &Context<'_>, index: usize, string: &[u8]) -> Result<()> {
    match string.len() >= LONG_STRING_BYTES {
        true => cx.check_cancel(),
        false => cx.check_cancel_sometimes(index),
    }
}
