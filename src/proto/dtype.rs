//! Converts between the tensors' `DType` and the `Dtype` of the messages.

use tenside_core::error::{Result, bail, error};
use tenside_core::tensor::DType;

use super::Dtype;

pub(crate) trait WireDType: Sized {
    fn to_wire(self) -> Dtype;

    /// Reads a field that may be left unspecified.
    fn from_optional_wire(number: i32) -> Result<Option<Self>>;

    fn from_wire(number: i32) -> Result<Self> {
        Self::from_optional_wire(number)?.ok_or_else(|| {
            error!(
                InvalidDtype,
                "a dtype is needed, such as DTYPE_F32 for floats or DTYPE_I64 for integers"
            )
        })
    }
}

macro_rules! pairs {
    ($($dtype:ident = $wire:ident,)+) => {
        impl WireDType for DType {
            fn to_wire(self) -> Dtype {
                match self {
                    $(Self::$dtype => Dtype::$wire,)+
                }
            }

            fn from_optional_wire(number: i32) -> Result<Option<Self>> {
                match Dtype::try_from(number) {
                    Ok(Dtype::Unspecified) => Ok(None),
                    $(Ok(Dtype::$wire) => Ok(Some(Self::$dtype)),)+
                    Err(_) => bail!(InvalidDtype, "there is no dtype number {number}"),
                }
            }
        }
    };
}

pairs! {
    Bool = Bool,
    U8 = U8,
    U16 = U16,
    U32 = U32,
    U64 = U64,
    I8 = I8,
    I16 = I16,
    I32 = I32,
    I64 = I64,
    F16 = F16,
    Bf16 = Bf16,
    F32 = F32,
    F64 = F64,
    F8E4M3 = F8e4m3fn,
    F8E5M2 = F8e5m2,
    F4E2M1 = F4e2m1fn,
    Q4_0 = Q40,
    Q4_1 = Q41,
    Q5_0 = Q50,
    Q5_1 = Q51,
    Q8_0 = Q80,
    Q8_1 = Q81,
    Q2K = Q2K,
    Q3K = Q3K,
    Q4K = Q4K,
    Q5K = Q5K,
    Q6K = Q6K,
    Q8K = Q8K,
    String = String,
}
