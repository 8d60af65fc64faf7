//! Measures how fast the CPU does `f32` multiply-adds that never wait for memory.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::time::Instant;

/// Independent sums. Twelve hide the latency of an FMA, and still fit in AVX2's registers.
const SUMS: usize = 12;
const STEPS: usize = 100_000;

/// Defines a function that does `STEPS` multiply-adds on each of `SUMS` vectors, and returns how
/// many that is in scalars.
macro_rules! burst {
    ($(#[$attribute:meta])* $name:ident, $splat:ident, $fma:ident) => {
        $(#[$attribute])*
        fn $name() -> usize {
            let factor = black_box($splat(0.5));
            let mut sums = black_box([$splat(1.0); SUMS]);
            for _ in 0..STEPS {
                for sum in &mut sums {
                    *sum = $fma(*sum, factor, factor);
                }
            }
            black_box(sums);
            STEPS * size_of_val(&sums) / size_of::<f32>()
        }
    };
}

#[cfg(target_arch = "x86_64")]
fn widest_burst() -> Option<usize> {
    use std::arch::x86_64::{_mm256_fmadd_ps, _mm256_set1_ps, _mm512_fmadd_ps, _mm512_set1_ps};

    burst! { #[target_feature(enable = "avx512f")] avx512, _mm512_set1_ps, _mm512_fmadd_ps }
    burst! { #[target_feature(enable = "fma")] fma, _mm256_set1_ps, _mm256_fmadd_ps }

    if is_x86_feature_detected!("avx512f") {
        // SAFETY: The CPU has AVX-512F.
        Some(unsafe { avx512() })
    } else if is_x86_feature_detected!("fma") {
        // SAFETY: The CPU has FMA.
        Some(unsafe { fma() })
    } else {
        None
    }
}

#[cfg(target_arch = "aarch64")]
fn widest_burst() -> Option<usize> {
    use std::arch::aarch64::{vdupq_n_f32, vfmaq_f32};

    burst! { #[target_feature(enable = "neon")] neon, vdupq_n_f32, vfmaq_f32 }

    // SAFETY: The CPU has NEON.
    std::arch::is_aarch64_feature_detected!("neon").then(|| unsafe { neon() })
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn widest_burst() -> Option<usize> {
    None
}

/// The seconds that `threads` threads together take for one multiply-add, over at least `seconds`.
/// `None` if the CPU has no vector FMA.
pub fn seconds_per_multiply_add(threads: usize, seconds: f64) -> Option<f64> {
    let rate = || {
        let began = Instant::now();
        let mut done = widest_burst()?;
        while began.elapsed().as_secs_f64() < seconds {
            done += widest_burst()?;
        }
        Some(done as f64 / began.elapsed().as_secs_f64())
    };
    std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|_| scope.spawn(rate)).collect();
        let rates = running.into_iter().map(|thread| thread.join().ok()?);
        rates.sum::<Option<f64>>().map(f64::recip)
    })
}
