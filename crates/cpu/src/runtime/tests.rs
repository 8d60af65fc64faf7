//! Checks that a run refuses kernels that break the contract, and stops when it is cancelled.

use tenside_core::kernel::{Convert, Operand, Scan, ScanKind};
use tenside_core::tensor::{DType, Layout};

use super::aliasing::has_distinct_positions;
use crate::testing::*;

fn copy(input: Operand, output: Operand) -> Convert {
    Convert {
        input,
        output,
        saturate: false,
    }
}

#[test]
#[cfg(debug_assertions)]
#[should_panic(expected = "more scratch than it declared")]
fn taking_undeclared_scratch_space_fails() {
    let mut case = Case::new(1);
    let input = case.input(DType::F32, &[5], View::Contiguous).operand;
    let output = case.output(DType::F32, &[5], View::Contiguous);
    let cpu = cpu(crate::InstructionSet::Portable, 1);
    let _ = case.run_once(
        &cpu,
        &not_compiled(copy(input, output)),
        &RunOptions::default(),
    );
}

#[test]
#[should_panic(expected = "an output visits a position twice")]
fn a_broadcast_output_is_refused() {
    let mut case = Case::new(1);
    let input = case.input(DType::F32, &[4, 5], View::Contiguous).operand;
    let output = case.output(DType::F32, &[4, 5], View::BroadcastFirstAxis);
    case.run(copy(input, output));
}

#[test]
#[should_panic(expected = "a run leaves its buffer")]
fn an_output_larger_than_its_buffer_is_refused() {
    let mut case = Case::new(1);
    let input = case.input(DType::F32, &[5], View::Contiguous).operand;
    let mut output = case.output(DType::F32, &[4], View::Contiguous);
    output.layout = Layout::contiguous(shape(&[5]));
    case.run(copy(input, output));
}

#[test]
#[should_panic(expected = "a write leaves its output")]
fn a_write_past_the_last_index_is_refused() {
    let mut case = Case::new(1);
    let input = case.input(DType::F32, &[9, 9], View::Transposed).operand;
    let output = case.output(DType::F32, &[9, 9], View::Contiguous);
    case.run(copy(input, output.narrow(0, 0, 8)));
}

#[test]
#[should_panic(expected = "cannot run in place")]
fn running_in_place_with_another_layout_is_refused() {
    let mut case = Case::new(1);
    let input = case.input(DType::F32, &[4, 4], View::Transposed).operand;
    let output = case.output(DType::F32, &[4, 4], View::Contiguous);
    let donor = Some(input.slot);
    case.run_in_place(copy(input, output), donor);
}

#[test]
#[should_panic(expected = "cannot run in place")]
fn running_a_scan_in_place_is_refused() {
    let mut case = Case::new(1);
    let input = case.input(DType::F32, &[4], View::Contiguous).operand;
    let output = case.output_over(&input, DType::F32);
    let donor = Some(input.slot);
    let kind = ScanKind::Sum;
    case.run_in_place(
        Scan {
            kind,
            input,
            output,
        },
        donor,
    );
}

#[test]
fn overlapping_rows_do_not_have_distinct_positions() {
    let rows_apart = |stride| {
        let all = Layout::contiguous(shape(&[20]));
        has_distinct_positions(&all.as_strided(shape(&[2, 3]), &[stride, 2], 0).unwrap())
    };
    assert!(!rows_apart(4));
    assert!(rows_apart(5));
}

#[test]
fn a_cancelled_run_stops_between_tiles() {
    let mut case = Case::new(1);
    let input = case.input(DType::F32, &[1], View::Contiguous).operand;
    let output = case.output(DType::F32, &[200_000], View::Contiguous);
    let input = input.broadcast_to(output.shape()).unwrap();
    let options = RunOptions::default();
    options.cancel.stop();
    assert!(
        case.error_of(copy(input, output), &options)
            .contains("cancelled")
    );
}
