//! Checks the generator, and that its values do not depend on how the output is tiled.

use tenside_core::kernel::{Distribution, Random};
use tenside_core::tensor::DType;

use super::philox;
use crate::testing::*;

/// These are the known-answer vectors that its authors publish with Random123.
#[test]
fn philox_gives_the_published_words() {
    assert_eq!(
        philox(0, [0; 4]),
        [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]
    );
    assert_eq!(
        philox(u64::MAX, [u32::MAX; 4]),
        [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]
    );
}

#[test]
fn an_element_depends_only_on_the_seed_and_its_index() {
    let [short, long] = [700, 33_001].map(|count| {
        let mut case = Case::new(0);
        let output = case.output(DType::F32, &[count], View::Contiguous);
        let distribution = Distribution::Uniform {
            low: -1.0,
            high: 1.0,
        };
        case.run(Random {
            distribution,
            seed: 7,
            output,
        })
    });
    for (short, long) in short.iter().zip(&long) {
        assert_same(&short[0], &long[0][..700]);
        assert!(long[0].iter().all(|value| (-1.0..1.0).contains(value)));
    }
}
