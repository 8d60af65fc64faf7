//! A register of floats, for loops that the compiler would not vectorise well by itself.

use std::cell::Cell;
use std::ops::{Add, Mul, Sub};

use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut, pod_read_unaligned};
use pulp::Simd;

/// A float type, with its registers and their instructions on any instruction set.
pub(crate) trait Element: Pod {
    type Register<S: Simd>: Pod;

    fn splat<S: Simd>(simd: S, value: Self) -> Self::Register<S>;
    fn sums<S: Simd>(simd: S, operands: [Self::Register<S>; 2]) -> Self::Register<S>;
    fn differences<S: Simd>(simd: S, operands: [Self::Register<S>; 2]) -> Self::Register<S>;
    fn products<S: Simd>(simd: S, operands: [Self::Register<S>; 2]) -> Self::Register<S>;
    fn maxima<S: Simd>(simd: S, operands: [Self::Register<S>; 2]) -> Self::Register<S>;
    fn fused<S: Simd>(simd: S, operands: [Self::Register<S>; 3]) -> Self::Register<S>;
    fn total<S: Simd>(simd: S, register: Self::Register<S>) -> Self;
    fn largest<S: Simd>(simd: S, register: Self::Register<S>) -> Self;
}

macro_rules! element {
    ($float:ty, $register:ident, $splat:ident, $fused:ident, $total:ident, $largest:ident,
     $($name:ident: $binary:ident),+) => {
        impl Element for $float {
            type Register<S: Simd> = S::$register;

            #[inline(always)]
            fn splat<S: Simd>(simd: S, value: Self) -> S::$register {
                simd.$splat(value)
            }

            $(#[inline(always)]
            fn $name<S: Simd>(simd: S, [a, b]: [S::$register; 2]) -> S::$register {
                simd.$binary(a, b)
            })+

            #[inline(always)]
            fn fused<S: Simd>(simd: S, [a, b, c]: [S::$register; 3]) -> S::$register {
                simd.$fused(a, b, c)
            }

            #[inline(always)]
            fn total<S: Simd>(simd: S, register: S::$register) -> Self {
                simd.$total(register)
            }

            #[inline(always)]
            fn largest<S: Simd>(simd: S, register: S::$register) -> Self {
                simd.$largest(register)
            }
        }
    };
}

element!(f32, f32s, splat_f32s, mul_add_e_f32s, reduce_sum_f32s, reduce_max_f32s,
    sums: add_f32s, differences: sub_f32s, products: mul_f32s, maxima: max_f32s);
element!(f64, f64s, splat_f64s, mul_add_e_f64s, reduce_sum_f64s, reduce_max_f64s,
    sums: add_f64s, differences: sub_f64s, products: mul_f64s, maxima: max_f64s);

#[derive(Clone, Copy)]
pub(crate) struct Vector<T: Element, S: Simd> {
    pub(super) simd: S,
    register: T::Register<S>,
}

impl<T: Element, S: Simd> Vector<T, S> {
    pub(crate) const LANES: usize = size_of::<T::Register<S>>() / size_of::<T>();

    #[inline(always)]
    pub(crate) fn splat(simd: S, value: T) -> Self {
        let register = T::splat(simd, value);
        Self { simd, register }
    }

    /// Loads the first of `values`, which must fill it.
    #[inline(always)]
    pub(crate) fn load(simd: S, values: &[T]) -> Self {
        let register = pod_read_unaligned(cast_slice(&values[..Self::LANES]));
        Self { simd, register }
    }

    #[inline(always)]
    pub(crate) fn store(self, values: &mut [T]) {
        cast_slice_mut(&mut values[..Self::LANES]).copy_from_slice(bytes_of(&self.register));
    }

    /// Like [`Self::load`], for a loop whose input may also be its output.
    #[inline(always)]
    pub(crate) fn get(simd: S, cells: &[Cell<T>]) -> Self {
        let start = cells[..Self::LANES].as_ptr().cast::<T::Register<S>>();
        // SAFETY: these cells have the size of a register, and any bits are a valid one.
        let register = unsafe { start.read_unaligned() };
        Self { simd, register }
    }

    #[inline(always)]
    pub(crate) fn set(self, cells: &[Cell<T>]) {
        let start = cells[..Self::LANES].as_ptr().cast::<T::Register<S>>();
        // SAFETY: as in `get`, and cells may be written through a shared reference.
        unsafe { start.cast_mut().write_unaligned(self.register) }
    }

    /// `self * factor + addend`, fused on every instruction set but the portable one.
    #[inline(always)]
    pub(crate) fn mul_add(self, factor: Self, addend: Self) -> Self {
        self.with(T::fused(
            self.simd,
            [self.register, factor.register, addend.register],
        ))
    }

    /// A lane in which either is NaN may get either.
    #[inline(always)]
    pub(crate) fn max(self, other: Self) -> Self {
        self.with(T::maxima(self.simd, [self.register, other.register]))
    }

    /// Applies a function to each lane. One that has no branches compiles to vector instructions.
    #[inline(always)]
    pub(crate) fn map(mut self, function: impl Fn(T) -> T) -> Self {
        for lane in cast_slice_mut(bytes_of_mut(&mut self.register)) {
            *lane = function(*lane);
        }
        self
    }

    #[inline(always)]
    pub(crate) fn total(self) -> T {
        T::total(self.simd, self.register)
    }

    #[inline(always)]
    pub(crate) fn largest(self) -> T {
        T::largest(self.simd, self.register)
    }

    #[inline(always)]
    fn with(self, register: T::Register<S>) -> Self {
        Self { register, ..self }
    }
}

macro_rules! operators {
    ($($operator:ident, $method:ident, $lanes:ident;)+) => {$(
        impl<T: Element, S: Simd> $operator for Vector<T, S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.with(T::$lanes(self.simd, [self.register, other.register]))
            }
        }
    )+};
}

operators! {
    Add, add, sums;
    Sub, sub, differences;
    Mul, mul, products;
}
