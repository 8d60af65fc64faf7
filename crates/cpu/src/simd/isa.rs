//! Chooses vector instructions at run time, and compiles a loop once for each choice.

#[cfg(target_arch = "aarch64")]
use pulp::aarch64::Neon;
#[cfg(target_arch = "x86_64")]
use pulp::x86::{V3, V4};

/// An upper limit on the instructions that kernels use. The variants go from least to most capable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InstructionSet {
    Portable,
    /// NEON without dotprod.
    NeonBase,
    Neon,
    Avx2,
    /// AVX-512 without VNNI or BF16.
    Avx512Base,
    /// AVX-512 without BF16.
    Avx512Vnni,
    Avx512,
}

impl InstructionSet {
    pub const ALL: [Self; 7] = [
        Self::Portable,
        Self::NeonBase,
        Self::Neon,
        Self::Avx2,
        Self::Avx512Base,
        Self::Avx512Vnni,
        Self::Avx512,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::NeonBase => "neon-base",
            Self::Neon => "neon",
            Self::Avx2 => "avx2",
            Self::Avx512Base => "avx512-base",
            Self::Avx512Vnni => "avx512-vnni",
            Self::Avx512 => "avx512",
        }
    }
}

/// The extensions of AVX-512 that this CPU has, and that kernels may use.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extensions {
    vnni: bool,
    bf16: bool,
}

#[cfg(target_arch = "x86_64")]
impl Extensions {
    pub(crate) fn detect(cap: InstructionSet) -> Self {
        Self {
            vnni: cap >= InstructionSet::Avx512Vnni && is_x86_feature_detected!("avx512vnni"),
            bf16: cap >= InstructionSet::Avx512 && is_x86_feature_detected!("avx512bf16"),
        }
    }

    /// Dot products of bytes.
    pub(crate) fn has_vnni(self) -> bool {
        self.vnni
    }

    /// Dot products of bf16.
    pub(crate) fn has_bf16(self) -> bool {
        self.bf16
    }
}

/// Proof that this CPU has F16C, which converts between f16 and f32. pulp's tokens do not cover it.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug)]
pub(crate) struct F16c(());

/// Proof that this CPU has an instruction set.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Isa {
    Portable,
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    #[cfg(target_arch = "x86_64")]
    Avx2(V3, F16c),
    #[cfg(target_arch = "x86_64")]
    Avx512(V4, F16c),
}

impl Isa {
    /// The best instruction set that the CPU has, up to `cap`.
    pub(crate) fn detect(cap: InstructionSet) -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("f16c") {
            if let Some(simd) = V4::try_new().filter(|_| cap >= InstructionSet::Avx512Base) {
                return Self::Avx512(simd, F16c(()));
            }
            if let Some(simd) = V3::try_new().filter(|_| cap >= InstructionSet::Avx2) {
                return Self::Avx2(simd, F16c(()));
            }
        }
        #[cfg(target_arch = "aarch64")]
        if let Some(simd) = Neon::try_new().filter(|_| cap >= InstructionSet::NeonBase) {
            return Self::Neon(simd);
        }
        Self::Portable
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(..) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(..) => "avx512",
        }
    }

    /// The AVX2 token, if this set includes AVX2. The CPU then has F16C too.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn avx2(self) -> Option<V3> {
        match self {
            Self::Portable => None,
            Self::Avx2(simd, _) => Some(simd),
            Self::Avx512(simd, _) => Some(*simd),
        }
    }

    pub(crate) fn up_to_avx2(self) -> Self {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd, f16c) => Self::Avx2(*simd, f16c),
            narrower => narrower,
        }
    }

    /// Every instruction set that the tests run on.
    #[cfg(test)]
    pub(crate) fn available() -> Vec<Self> {
        let sets = crate::testing::instruction_sets().into_iter();
        sets.map(Self::detect).collect()
    }
}

/// A token that [`vectorized!`] passes to its body.
pub(crate) trait Token: pulp::Simd {
    /// The AVX2 token, if this one includes it.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn avx2_token(self) -> Option<V3> {
        None
    }

    /// The AVX-512 token, if this is it.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn avx512_token(self) -> Option<V4> {
        None
    }

    /// The NEON token, if this is it.
    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    fn neon_token(self) -> Option<Neon> {
        None
    }
}

impl Token for pulp::Scalar {}

#[cfg(target_arch = "aarch64")]
impl Token for Neon {
    #[inline(always)]
    fn neon_token(self) -> Option<Neon> {
        Some(self)
    }
}

#[cfg(target_arch = "x86_64")]
impl Token for V3 {
    #[inline(always)]
    fn avx2_token(self) -> Option<V3> {
        Some(self)
    }
}

#[cfg(target_arch = "x86_64")]
impl Token for V4 {
    #[inline(always)]
    fn avx2_token(self) -> Option<V3> {
        Some(*self)
    }

    #[inline(always)]
    fn avx512_token(self) -> Option<V4> {
        Some(self)
    }
}

/// Makes a closure `FnOnce` and no more. Any other is called through a shim that the compiler may not
/// inline, and its body then lacks the instructions.
#[inline(always)]
pub(crate) fn called_once<R>(body: impl FnOnce() -> R) -> impl FnOnce() -> R {
    body
}

/// `vectorized!(isa, |simd| body)` compiles the body for each instruction set, with `simd` as its
/// [`pulp::Simd`] token, and runs the one for `isa`. Only code that is inlined into the body gets
/// the instructions, so what it calls in a loop must be `#[inline(always)]`.
macro_rules! vectorized {
    ($isa:expr, |$simd:pat_param| $body:expr) => {
        match $isa {
            $crate::simd::isa::Isa::Portable => {
                let $simd = pulp::Scalar::new();
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::simd::isa::Isa::Neon(token) => {
                $crate::simd::isa::vectorized!(@with token, $simd, $body)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::isa::Isa::Avx2(token, _) => {
                $crate::simd::isa::vectorized!(@with token, $simd, $body)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::isa::Isa::Avx512(token, _) => {
                $crate::simd::isa::vectorized!(@with token, $simd, $body)
            }
        }
    };
    (@with $token:ident, $simd:pat_param, $body:expr) => {
        $token.vectorize($crate::simd::isa::called_once(
            #[inline(always)]
            || {
                let $simd = $token;
                $body
            },
        ))
    };
}

pub(crate) use vectorized;
