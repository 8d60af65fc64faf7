//! Converts one number between its bytes and its text.

use std::str::FromStr;

use bytemuck::{Pod, bytes_of, pod_read_unaligned as read};
use bytes::Bytes;
use half::{bf16, f16};
use tenside_core::error::{Error, Result, ensure, error};
use tenside_core::tensor::DType;
use tenside_formats::Quoted;
use tenside_tables::Column;

use crate::proto::{TensorData, WireDType};

/// How protobuf's JSON spells the floats for which JSON has no number.
pub(super) const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// A text that [`push_number`] reads back exactly. `bytes` is one element of a plain dtype.
pub(super) fn number_text(dtype: DType, bytes: &[u8]) -> String {
    let text = match dtype {
        DType::Bool => return (bytes[0] != 0).to_string(),
        DType::U8 => return bytes[0].to_string(),
        DType::U16 => return read::<u16>(bytes).to_string(),
        DType::U32 => return read::<u32>(bytes).to_string(),
        DType::U64 => return read::<u64>(bytes).to_string(),
        DType::I8 => return read::<i8>(bytes).to_string(),
        DType::I16 => return read::<i16>(bytes).to_string(),
        DType::I32 => return read::<i32>(bytes).to_string(),
        DType::I64 => return read::<i64>(bytes).to_string(),
        DType::F16 => format!("{:?}", read::<f16>(bytes).to_f32()),
        DType::Bf16 => format!("{:?}", read::<bf16>(bytes).to_f32()),
        DType::F32 => format!("{:?}", read::<f32>(bytes)),
        DType::F64 => format!("{:?}", read::<f64>(bytes)),
        _ => unreachable!("the dtype is plain"),
    };
    match text.strip_suffix("inf") {
        Some(sign) => format!("{sign}Infinity"),
        None => text,
    }
}

/// The dtype in which a column's numbers are sent. The server makes small floats and blocks of `f32`.
pub(super) fn sent_dtype(dtype: DType) -> DType {
    match dtype.holds_floats() && !dtype.is_plain() {
        true => DType::F32,
        false => dtype,
    }
}

/// Adds one element of a plain dtype. Floats are rounded, and a number out of range is refused.
pub(super) fn push_number(dtype: DType, text: &str, data: &mut Vec<u8>) -> Result<()> {
    let fits = |is_finite: bool| is_finite || NOT_FINITE.contains(&text);
    let wide = || text.parse::<f64>().ok();
    let pushed = match dtype {
        DType::Bool => push(text.parse::<bool>().ok().map(u8::from), data),
        DType::U8 => push(integer::<u8>(text), data),
        DType::U16 => push(integer::<u16>(text), data),
        DType::U32 => push(integer::<u32>(text), data),
        DType::U64 => push(integer::<u64>(text), data),
        DType::I8 => push(integer::<i8>(text), data),
        DType::I16 => push(integer::<i16>(text), data),
        DType::I32 => push(integer::<i32>(text), data),
        DType::I64 => push(integer::<i64>(text), data),
        DType::F16 => push(
            wide().map(f16::from_f64).filter(|x| fits(x.is_finite())),
            data,
        ),
        DType::Bf16 => push(
            wide().map(bf16::from_f64).filter(|x| fits(x.is_finite())),
            data,
        ),
        DType::F32 => push(
            text.parse::<f32>().ok().filter(|x| fits(x.is_finite())),
            data,
        ),
        DType::F64 => push(wide().filter(|x| fits(x.is_finite())), data),
        _ => None,
    };
    pushed.ok_or_else(|| {
        let wanted = match dtype {
            DType::Bool => "true or false".into(),
            _ if dtype.is_integer() => format!("a whole number in digits that fits {dtype}"),
            _ => format!("a number that fits {dtype}"),
        };
        error!(InvalidData, "{} is not {wanted}", Quoted(text))
    })
}

fn push(number: Option<impl Pod>, data: &mut Vec<u8>) -> Option<()> {
    number.map(|number| data.extend_from_slice(bytes_of(&number)))
}

/// Takes `7.0` too, as data frames write it, without passing through a float.
fn integer<T: FromStr>(text: &str) -> Option<T> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let is_whole = fraction.bytes().all(|digit| digit == b'0');
    whole.parse().ok().filter(|_| is_whole)
}

/// A list of a column's values, from words of the command line.
pub(super) fn from_words<'a>(
    column: &Column,
    words: impl IntoIterator<Item = &'a [u8]>,
) -> Result<TensorData> {
    ensure!(
        column.shape.is_empty(),
        InvalidShape,
        "the column {:?} holds {column}, not single values",
        column.name
    );
    let dtype = sent_dtype(column.dtype);
    if dtype == DType::String {
        let strings = words.into_iter().map(Bytes::copy_from_slice);
        return Ok(TensorData::from_byte_strings(strings));
    }
    let blame = |error: Error| error.context(format!("column {:?}", column.name));
    let mut data = Vec::new();
    for word in words {
        push_number(dtype, &String::from_utf8_lossy(word), &mut data).map_err(blame)?;
    }
    Ok(TensorData {
        dtype: dtype.to_wire().into(),
        shape: vec![(data.len() / dtype.block_bytes()) as i64],
        data: data.into(),
        ..TensorData::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(dtype: DType, text: &str) -> Option<Vec<u8>> {
        let mut data = Vec::new();
        push_number(dtype, text, &mut data).ok().map(|()| data)
    }

    #[test]
    fn random_bits_come_back_from_their_text() {
        let mut random = fastrand::Rng::with_seed(1);
        let is_number = |dtype: &&DType| dtype.is_plain() && **dtype != DType::Bool;
        for &dtype in DType::ALL.iter().filter(is_number) {
            for _ in 0..20_000 {
                let bytes = &random.u64(..).to_le_bytes()[..dtype.block_bytes()];
                let text = number_text(dtype, bytes);
                let back = parse(dtype, &text).unwrap();
                assert_eq!(number_text(dtype, &back), text);
                assert!(back == bytes || text == "NaN", "{dtype} {text}");
            }
        }
    }

    #[test]
    fn a_number_is_never_clamped_or_truncated() {
        let odd = (1i64 << 53) + 1;
        let parsed = parse(DType::I64, &format!("{odd}.0"));
        assert_eq!(parsed.unwrap(), odd.to_le_bytes());
        for (dtype, text) in [
            (DType::I64, "9223372036854775808"),
            (DType::I64, "1.5"),
            (DType::I64, "1.0e3"),
            (DType::U8, "-1"),
            (DType::F16, "70000"),
            (DType::F32, "1e39"),
            (DType::F64, "1e309"),
            (DType::Bool, "2"),
        ] {
            assert_eq!(parse(dtype, text), None, "{dtype} {text}");
        }
    }
}
