//! The values of a float dtype that lie in a range.

use half::{bf16, f16};

use super::DType;

/// The smallest and the largest value of a float dtype in `low..high`.
pub fn values_within(dtype: DType, low: f64, high: f64) -> (f64, f64) {
    let sign = 1 << (8 * dtype.block_bytes() - 1);
    let next_up = |bits: u64| match bits & sign {
        _ if bits == sign => 1,
        0 => bits + 1,
        _ => bits - 1,
    };
    let mut least = nearest_bits(dtype, low);
    if value_of(dtype, least) < low {
        least = next_up(least);
    }
    let mut greatest = nearest_bits(dtype, high);
    if value_of(dtype, greatest) >= high {
        greatest = next_up(greatest ^ sign) ^ sign;
    }
    (value_of(dtype, least), value_of(dtype, greatest))
}

fn nearest_bits(dtype: DType, value: f64) -> u64 {
    match dtype {
        DType::F16 => f16::from_f64(value).to_bits().into(),
        DType::Bf16 => bf16::from_f64(value).to_bits().into(),
        DType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

fn value_of(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F16 => f16::from_bits(bits as u16).into(),
        DType::Bf16 => bf16::from_bits(bits as u16).into(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_range_includes_its_start_and_excludes_its_end() {
        assert_eq!(
            values_within(DType::Bf16, 1.0, 2.0),
            (1.0, 2.0 - 1.0 / 128.0)
        );
        assert_eq!(
            values_within(DType::F64, -1.0, 0.0),
            (-1.0, -f64::from_bits(1))
        );
    }

    #[test]
    fn bounds_between_two_values_round_inward() {
        let step = 1.0 / 1024.0;
        assert_eq!(
            values_within(DType::F16, 1.0001, 1.0029),
            (1.0 + step, 1.0 + 2.0 * step)
        );
    }
}
