//! Runs a tokenizer over a batch, and pads the rows that it gives.

pub(super) mod groups;

use std::borrow::Cow;

use tenside_core::error::{Result, error};
use tenside_core::kernel::{Detokenize, Operand, PadTokens, Token, Tokenize};
use tenside_core::strings::Strings;

use super::strings::operands::{charge, collect_strings, in_item, read_strings, whole_output};
use crate::runtime::context::Context;

/// An error shows this much of a name that the caller gave.
const MAX_SHOWN_CHARS: usize = 100;

/// A row's bytes need not be aligned.
fn tokens_of(row: &[u8]) -> impl ExactSizeIterator<Item = Token> {
    let tokens = row.as_chunks::<{ size_of::<Token>() }>().0;
    tokens.iter().map(|&bytes| bytemuck::cast(bytes))
}

pub(crate) fn tokenize<'a>(cx: &Context<'a>, kernel: &Tokenize) -> Result<()> {
    let texts = read_strings(cx, &kernel.texts);
    let pairs = kernel.pairs.as_ref().map(|pairs| read_strings(cx, pairs));
    let prompt = chosen_prompt(cx, kernel)?;
    let budget = &cx.unplanned().budget;
    let first = |index: usize| {
        let text = texts.text(index)?;
        if prompt.is_empty() {
            return Ok((Cow::from(text), None));
        }
        let charge = charge::<u8>(cx, prompt.len() + text.len())?;
        Ok((Cow::from([prompt, text].concat()), Some(charge)))
    };
    let second = |pairs: &Strings<'a>, index: usize| {
        (pairs.text(index)).map_err(|error| error.context("the pair's second text"))
    };
    // A text that is in every pair, as a query is, is read only once.
    let is_shared = |side: &Operand| side.count() > 1 && side.layout.strides() == [0];
    let pair_with = |shared: Result<&str>, is_first| {
        let read = |text| {
            (kernel.tokenizer).pair_with(text, is_first, kernel.options, budget, cx.cancel())
        };
        shared.and_then(read).map_err(|error| in_item(error, 0))
    };
    let count = texts.count();
    let longest = match &pairs {
        Some(pairs) if is_shared(&kernel.texts) => {
            let (text, _charge) = first(0).map_err(|error| in_item(error, 0))?;
            let encode = pair_with(Ok(&text), true)?;
            collect_strings(cx, count, |index| encode(second(pairs, index)?))
        }
        Some(pairs) if kernel.pairs.as_ref().is_some_and(is_shared) => {
            let encode = pair_with(second(pairs, 0), false)?;
            collect_strings(cx, count, |index| encode(&first(index)?.0))
        }
        _ => collect_strings(cx, count, |index| {
            let (text, _charge) = first(index)?;
            let pair = pairs.as_ref().map(|all| second(all, index)).transpose()?;
            (kernel.tokenizer).encode(&text, pair, kernel.options, budget, cx.cancel())
        }),
    }?;
    // SAFETY: this is the only access to the output.
    let output = unsafe { whole_output(cx, &kernel.longest) };
    output[0] = (longest / size_of::<Token>()) as i64;
    Ok(())
}

fn chosen_prompt<'k>(cx: &Context<'_>, kernel: &'k Tokenize) -> Result<&'k str> {
    let prompts = &*kernel.prompts;
    let name = match &kernel.prompt_name {
        Some(name) => read_strings(cx, name).text(0)?,
        None => "",
    };
    if name.is_empty() {
        return Ok(&prompts.default);
    }
    let found = prompts.by_name.iter().find(|(known, _)| known == name);
    found.map(|(_, prompt)| prompt.as_str()).ok_or_else(|| {
        let name: String = name.chars().take(MAX_SHOWN_CHARS).collect();
        let names = Vec::from_iter(prompts.by_name.iter().map(|(known, _)| known));
        error!(
            InvalidData,
            "the model has no prompt {name:?}, only {names:?}"
        )
    })
}

pub(crate) fn pad(cx: &Context<'_>, kernel: &PadTokens) -> Result<()> {
    let width = kernel.ids.size_from_end(0);
    let outputs = [&kernel.ids, &kernel.mask, &kernel.type_ids];
    // SAFETY: each output has a slot of its own, and this is the only access to it.
    let [ids, mask, type_ids] = outputs.map(|output| unsafe { whole_output::<i64>(cx, output) });
    for (index, row) in read_strings(cx, &kernel.rows).iter().enumerate() {
        let mut tokens = tokens_of(row);
        let padding_before = match kernel.padding.is_on_left {
            true => width - tokens.len(),
            false => 0,
        };
        for column in 0..width {
            let place = index * width + column;
            cx.check_cancel_sometimes(place)?;
            let own = (column >= padding_before).then(|| tokens.next()).flatten();
            let token = own.unwrap_or(kernel.padding.token);
            ids[place] = token.id.into();
            mask[place] = own.is_some().into();
            type_ids[place] = token.type_id.into();
        }
    }
    Ok(())
}

pub(crate) fn detokenize(cx: &Context<'_>, kernel: &Detokenize) -> Result<()> {
    let len = kernel.ids.size_from_end(0);
    let all_ids = cx.reader(&kernel.ids);
    let budget = &cx.unplanned().budget;
    let decode = |index: usize| {
        let _copies = charge::<[u32; 3]>(cx, len)?;
        let mut wide = vec![0i64; len];
        if len > 0 {
            all_ids.load(index * len, &mut wide);
        }
        let mut ids = Vec::with_capacity(len);
        for id in wide {
            let out_of_range = |_| error!(IndexOutOfRange, "no token has the id {id}");
            ids.push(u32::try_from(id).map_err(out_of_range)?);
        }
        let text =
            (kernel.tokenizer).decode(&ids, kernel.keeps_special_tokens, budget, cx.cancel());
        text.map(String::into_bytes)
    };
    collect_strings(cx, kernel.texts.count(), decode).map(drop)
}
