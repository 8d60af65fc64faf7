//! Sorts rows of tokens into the groups that go through a network together.
//!
//! A group's string has a `u32` length for each of its texts, and then their rows.

use tenside_core::error::Result;
use tenside_core::kernel::{GroupTokens, Grouping, Token, UnpackGroup};

use super::tokens_of;
use crate::kernels::strings::operands::{charge, read_strings, whole_output, write_strings};
use crate::runtime::context::Context;

const LENGTH_BYTES: usize = size_of::<u32>();

/// How many of the first texts make a group, given their lengths. There is at least one text.
fn group_len(grouping: Grouping, mut lens: impl Iterator<Item = usize>) -> usize {
    let first = lens.next().unwrap_or(0);
    // An empty text counts as a token, so that no group is endless.
    let mut tokens = first.max(1);
    let joins = |&len: &usize| {
        tokens += len.max(1);
        tokens <= grouping.max_tokens && (grouping.is_packed || len == first)
    };
    1 + lens.take_while(joins).count()
}

pub(crate) fn group(cx: &Context<'_>, kernel: &GroupTokens) -> Result<()> {
    let rows = read_strings(cx, &kernel.rows);
    let len_of = |&row: &usize| rows.range(row).len() / size_of::<Token>();
    let _order = charge::<usize>(cx, rows.count())?;
    let mut order = Vec::from_iter(0..rows.count());
    if !kernel.grouping.is_packed {
        order.sort_unstable_by_key(|row| (len_of(row), *row));
    }
    let outputs = [&kernel.sizes, &kernel.count, &kernel.places];
    // SAFETY: each output has a slot of its own, and this is the only access to it.
    let [sizes, count, places] = outputs.map(|output| unsafe { whole_output::<i64>(cx, output) });
    for (place, &row) in order.iter().enumerate() {
        places[row] = place as i64;
    }
    count[0] = 0;

    let total_len = rows.iter().map(|row| LENGTH_BYTES + row.len()).sum();
    write_strings(cx, rows.count(), total_len, |writer| {
        let mut rest = &order[..];
        for (nth, size) in sizes.as_chunks_mut().0.iter_mut().enumerate() {
            if rest.is_empty() {
                *size = [0, 0];
                writer.place(nth, 0);
                continue;
            }
            cx.check_cancel()?;
            let members;
            (members, rest) = rest.split_at(group_len(kernel.grouping, rest.iter().map(len_of)));
            let tokens: usize = members.iter().map(len_of).sum();
            let width = match kernel.grouping.is_packed {
                true => tokens,
                false => tokens / members.len(),
            };
            *size = [members.len() as i64, width as i64];
            count[0] += 1;

            let lens_bytes = members.len() * LENGTH_BYTES;
            let group = writer.place(nth, lens_bytes + tokens * size_of::<Token>());
            let (lens, mut free) = group.split_at_mut(lens_bytes);
            for (len, member) in lens.as_chunks_mut().0.iter_mut().zip(members) {
                *len = (len_of(member) as u32).to_le_bytes();
                let row = rows.get(*member);
                let place;
                (place, free) = free.split_at_mut(row.len());
                place.copy_from_slice(row);
            }
        }
        Ok(())
    })
}

pub(crate) fn unpack(cx: &Context<'_>, kernel: &UnpackGroup) -> Result<()> {
    let outputs = [
        &kernel.ids,
        &kernel.type_ids,
        &kernel.positions,
        &kernel.offsets,
    ];
    // SAFETY: each output has a slot of its own, and this is the only access to it.
    let [ids, type_ids, positions, offsets] =
        outputs.map(|output| unsafe { whole_output::<i64>(cx, output) });
    let group = read_strings(cx, &kernel.group).get(0);
    let (lens, rows) = group.split_at((offsets.len() - 1) * LENGTH_BYTES);
    assert_eq!(
        tokens_of(rows).len(),
        ids.len(),
        "the sizes are the group's"
    );
    for (place, token) in tokens_of(rows).enumerate() {
        ids[place] = token.id.into();
        type_ids[place] = token.type_id.into();
    }
    let mut end = 0;
    offsets[0] = 0;
    for (&len, offset) in lens.as_chunks().0.iter().zip(&mut offsets[1..]) {
        for position in 0..u32::from_le_bytes(len) {
            positions[end] = position.into();
            end += 1;
        }
        *offset = end as i64;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_ends_at_the_limit_or_at_another_length() {
        for (is_packed, lens, want) in [
            (true, &[3, 5, 2, 1][..], 3),
            (false, &[3, 3, 4], 2),
            (false, &[3, 3, 3, 3], 3),
            (true, &[50, 1], 1),
            (true, &[0; 100], 10),
        ] {
            let grouping = Grouping {
                is_packed,
                max_tokens: 10,
            };
            assert_eq!(group_len(grouping, lens.iter().copied()), want, "{lens:?}");
        }
    }
}
