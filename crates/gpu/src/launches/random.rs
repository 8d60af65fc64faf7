//! Random numbers.

use tenside_core::kernel::{Compute, Distribution, Random};
use tenside_core::tensor::values_within;

use super::{Argument, Launch, Template};

pub(super) fn random(random: &Random) -> Launch {
    let dtype = random.output.dtype;
    let count = random.output.count();
    let launch = Launch::new(Template::Draw, count)
        .define("T", Compute::of(dtype).dtype())
        .flat("output", &random.output)
        .with("seed", Argument::Integer(random.seed as i64))
        .size("count", count)
        .threads(count);
    match random.distribution {
        Distribution::Normal { mean, std } => launch
            .define("DISTRIBUTION", "normal")
            .float("mean", mean)
            .float("deviation", std),
        Distribution::Uniform { low, high } => {
            let (least, most) = values_within(dtype, low, high);
            let launch = launch.float("low", low).float("high", high);
            let launch = launch.float("least", least).float("most", most);
            launch.define("DISTRIBUTION", "uniform")
        }
    }
}
