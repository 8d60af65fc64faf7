//! Adds the times of a run's steps to its call's span.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::get_active_span;
use tenside_graph::Graph;

/// OpenTelemetry's default limit on the events of a span.
const MAX_EVENTS: usize = 128;

/// Adds an event for each of the slowest steps, in the program's order. `step_times` is empty
/// unless the request has `time_steps`.
pub(super) fn add_step_events(graph: &Graph, step_times: &[Duration]) {
    if step_times.is_empty() || !get_active_span(|span| span.is_recording()) {
        return;
    }
    let mut steps: BTreeMap<_, _> = slowest(step_times).map(|index| (index, None)).collect();
    for node in graph.nodes() {
        // The nodes of a called program count towards the `call` step.
        let mut outermost = &node.provenance;
        while let Some(call) = &outermost.call {
            outermost = &call.caller;
        }
        if let Some((index, op)) = outermost.step
            && let Some(found) = steps.get_mut(&index)
        {
            *found = Some((op, &outermost.label));
        }
    }
    for (index, found) in steps {
        let mut attributes = vec![
            KeyValue::new("tenside.step.index", index as i64),
            KeyValue::new("tenside.step.seconds", step_times[index].as_secs_f64()),
        ];
        // A step has no node if it calls a program that has no steps.
        if let Some((op, label)) = found {
            attributes.push(KeyValue::new("tenside.step.op", op));
            attributes.extend(
                label
                    .clone()
                    .map(|label| KeyValue::new("tenside.step.label", label)),
            );
        }
        get_active_span(|span| span.add_event("tenside.step", attributes));
    }
}

/// The indices of the [`MAX_EVENTS`] slowest steps, in no particular order.
fn slowest(step_times: &[Duration]) -> impl Iterator<Item = usize> {
    let mut indices: Vec<_> = (0..step_times.len()).collect();
    if indices.len() > MAX_EVENTS {
        indices
            .select_nth_unstable_by_key(MAX_EVENTS, |&index| (Reverse(step_times[index]), index));
    }
    indices.into_iter().take(MAX_EVENTS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_slowest_steps_are_chosen() {
        for count in [1, MAX_EVENTS, MAX_EVENTS + 1, 1000] {
            let nanos = |index: usize| index * 7 % count;
            let times: Vec<_> = (0..count)
                .map(|index| Duration::from_nanos(nanos(index) as u64))
                .collect();
            let mut chosen: Vec<_> = slowest(&times).map(nanos).collect();
            chosen.sort_unstable();
            assert_eq!(
                chosen,
                Vec::from_iter(count.saturating_sub(MAX_EVENTS)..count)
            );
        }
    }
}
