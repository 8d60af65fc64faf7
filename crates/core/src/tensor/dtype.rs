//! Element types, and how many bytes they take.
//!
//! Kernels in another crate call these methods on constants in their inner loops, hence `#[inline]`.

use std::fmt;
use std::str::FromStr;

use super::Shape;
use crate::error::{Error, Result, ensure, error};

/// What a dtype's values are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Bool,
    Unsigned,
    Signed,
    Float,
    /// A float of 8 bits or fewer, for storage only.
    SmallFloat,
    /// Floats quantised a block at a time, for storage only.
    Block,
    /// Byte strings of any length. An element is a [span](crate::strings).
    String,
}

macro_rules! dtypes {
    ($($variant:ident $name:literal $kind:ident $elements:literal in $bytes:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum DType {
            $($variant,)+
        }

        impl DType {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            #[inline]
            pub const fn kind(self) -> Kind {
                match self { $(Self::$variant => Kind::$kind,)+ }
            }

            /// How many elements are stored together; 1 where each has bytes of its own.
            #[inline]
            pub const fn block_len(self) -> usize {
                match self { $(Self::$variant => $elements,)+ }
            }

            /// The size of a block, which for most dtypes is one element.
            #[inline]
            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$variant => $bytes,)+ }
            }
        }
    };
}

dtypes! {
    Bool "bool" Bool 1 in 1,
    U8 "u8" Unsigned 1 in 1,
    U16 "u16" Unsigned 1 in 2,
    U32 "u32" Unsigned 1 in 4,
    U64 "u64" Unsigned 1 in 8,
    I8 "i8" Signed 1 in 1,
    I16 "i16" Signed 1 in 2,
    I32 "i32" Signed 1 in 4,
    I64 "i64" Signed 1 in 8,
    F16 "f16" Float 1 in 2,
    Bf16 "bf16" Float 1 in 2,
    F32 "f32" Float 1 in 4,
    F64 "f64" Float 1 in 8,
    F8E4M3 "f8e4m3fn" SmallFloat 1 in 1,
    F8E5M2 "f8e5m2" SmallFloat 1 in 1,
    F4E2M1 "f4e2m1fn" SmallFloat 2 in 1,
    Q4_0 "q4_0" Block 32 in 18,
    Q4_1 "q4_1" Block 32 in 20,
    Q5_0 "q5_0" Block 32 in 22,
    Q5_1 "q5_1" Block 32 in 24,
    Q8_0 "q8_0" Block 32 in 34,
    Q8_1 "q8_1" Block 32 in 36,
    Q2K "q2_k" Block 256 in 84,
    Q3K "q3_k" Block 256 in 110,
    Q4K "q4_k" Block 256 in 144,
    Q5K "q5_k" Block 256 in 176,
    Q6K "q6_k" Block 256 in 210,
    Q8K "q8_k" Block 256 in 292,
    String "string" String 1 in 8,
}

impl DType {
    /// Whether it is f16, bf16, f32 or f64.
    #[inline]
    pub fn is_float(self) -> bool {
        self.kind() == Kind::Float
    }

    #[inline]
    pub fn is_integer(self) -> bool {
        matches!(self.kind(), Kind::Unsigned | Kind::Signed)
    }

    /// Whether every op can compute on it, as opposed to small floats, blocks and strings.
    #[inline]
    pub fn is_plain(self) -> bool {
        !matches!(self.kind(), Kind::SmallFloat | Kind::Block | Kind::String)
    }

    /// Whether its values are floats, however they are stored.
    #[inline]
    pub fn holds_floats(self) -> bool {
        matches!(self.kind(), Kind::Float | Kind::SmallFloat | Kind::Block)
    }

    /// What the address of its first element must be a multiple of.
    #[inline]
    pub fn alignment(self) -> usize {
        if self.is_plain() {
            self.block_bytes()
        } else {
            1
        }
    }

    /// The size of `count` elements. `count` is a whole number of blocks, and fits in a [`Shape`].
    #[inline]
    pub const fn bytes_for(self, count: usize) -> usize {
        count / self.block_len() * self.block_bytes()
    }

    /// The size of a contiguous tensor, if this dtype can have that shape. Strings have no such size, so
    /// whatever allocates by it refuses them.
    pub fn size_bytes(self, shape: &Shape) -> Result<usize> {
        ensure!(
            self != Self::String,
            InvalidDtype,
            "it cannot make strings; send them as `string_values` or `bytes_values`, in Create or in a run's `inputs`"
        );
        let block = self.block_len();
        ensure!(
            shape.last().unwrap_or(&1).is_multiple_of(block),
            InvalidShape,
            "the last axis of {self}{shape} is not whole blocks of {block}"
        );
        Ok(self.bytes_for(shape.count()))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = |dtype: &&Self| dtype.name().eq_ignore_ascii_case(text);
        Self::ALL.iter().find(named).copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|dtype| dtype.name()).collect();
            error!(InvalidDtype, "{text:?} is not one of {}", names.join(", "))
        })
    }
}
