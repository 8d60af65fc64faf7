//! The `descr` of a .npy header, which may be any string that `numpy.dtype` takes.

use tenside_core::error::{Result, ensure, error};
use tenside_core::tensor::{DType, Kind};

/// NumPy's one-letter codes and names. Those of C's types have the sizes of 64-bit Linux and macOS.
const SPELLINGS: [(DType, &str, &[&str]); 12] = [
    (DType::Bool, "?", &["bool", "bool_"]),
    (DType::I8, "b", &["int8", "byte"]),
    (DType::I16, "h", &["int16", "short"]),
    (DType::I32, "i", &["int32", "intc"]),
    (
        DType::I64,
        "lqnp",
        &["int64", "int", "int_", "intp", "long", "longlong"],
    ),
    (DType::U8, "B", &["uint8", "ubyte"]),
    (DType::U16, "H", &["uint16", "ushort"]),
    (DType::U32, "I", &["uint32", "uintc"]),
    (
        DType::U64,
        "LQNP",
        &["uint64", "uint", "uintp", "ulong", "ulonglong"],
    ),
    (DType::F16, "e", &["float16", "half"]),
    (DType::F32, "f", &["float32", "single"]),
    (DType::F64, "d", &["float64", "float", "double"]),
];

#[derive(Debug, PartialEq)]
pub(super) struct Descr {
    pub(super) dtype: DType,
    pub(super) big_endian: bool,
}

impl Descr {
    /// Reads a name such as `float32`, or a code such as `f4` or `f` after any byte order.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let code = text.strip_prefix(['<', '>', '|', '=']).unwrap_or(text);
        ensure!(
            !code.starts_with('O') && !code.starts_with("object"),
            InvalidFile,
            "it is an object array, which is a pickle and is never read"
        );
        let is_kind_and_size = |dtype: DType| {
            let size = kind_letter(dtype).and_then(|letter| code.strip_prefix(letter));
            size.is_some_and(|size| size.trim_ascii_start().parse() == Ok(dtype.block_bytes()))
        };
        let found = SPELLINGS.iter().find(|(dtype, letters, names)| {
            let is_letter = code.len() == 1 && letters.contains(code);
            is_letter || is_kind_and_size(*dtype) || names.contains(&text)
        });
        let (dtype, ..) =
            found.ok_or_else(|| error!(InvalidFile, "Tenside lacks its dtype {text:?}"))?;
        Ok(Self {
            dtype: *dtype,
            big_endian: text.starts_with('>'),
        })
    }
}

/// What NumPy writes for a little-endian array, such as `<f4`, if it has the dtype.
pub(super) fn descr_of(dtype: DType) -> Option<String> {
    let size = dtype.block_bytes();
    let order = if size == 1 { '|' } else { '<' };
    Some(format!("{order}{}{size}", kind_letter(dtype)?))
}

fn kind_letter(dtype: DType) -> Option<char> {
    match dtype.kind() {
        Kind::Bool => Some('b'),
        Kind::Unsigned => Some('u'),
        Kind::Signed => Some('i'),
        Kind::Float if dtype != DType::Bf16 => Some('f'),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_is_read() {
        for &dtype in DType::ALL.iter() {
            if let Some(text) = descr_of(dtype) {
                assert_eq!(Descr::parse(&text).unwrap().dtype, dtype);
            }
        }
    }

    #[test]
    fn a_size_turns_the_letter_of_int8_into_that_of_bool() {
        assert_eq!(Descr::parse("b").unwrap().dtype, DType::I8);
        assert_eq!(Descr::parse("b1").unwrap().dtype, DType::Bool);
    }

    #[test]
    fn what_numpy_refuses_is_refused() {
        for text in ["", "<", "u", "lq", "?1", "d8", "f3", ">float32", "<<f4"] {
            assert!(Descr::parse(text).is_err(), "{text}");
        }
    }
}
