//! Which tables a graph reads and writes, and where its searches' filters come from.
//!
//! A filter has a bool for each row of one version of a table. One that a run computes from the table's
//! columns fits by construction. One that rests on a list from outside the run may be from any version.

use std::sync::Arc;

use crate::graph::Graph;
use crate::ops::{Create, Op, TableAction};

/// How many tables one run may use. A set of them is then one word.
pub const MAX_TABLES: usize = u64::BITS as usize;

pub struct TableUse {
    pub name: Arc<str>,
    pub is_read: bool,
    pub is_written: bool,
    /// Whether a filter reads none of its columns, or has a list among its constants.
    pub(crate) has_outside_filter: bool,
    /// The indices of the graph's inputs that a filter takes element by element.
    pub(crate) filter_inputs: Vec<usize>,
}

/// Stops at the first table past [`MAX_TABLES`].
pub(crate) fn table_uses(graph: &Graph) -> Vec<TableUse> {
    let mut uses: Vec<TableUse> = Vec::new();
    let mut has_filter = false;
    for node in &graph.nodes {
        let Op::TableOp(op) = &node.op else { continue };
        let known = uses.iter().position(|each| each.name == op.table);
        let index = known.unwrap_or_else(|| {
            uses.push(TableUse {
                name: op.table.clone(),
                is_read: false,
                is_written: false,
                has_outside_filter: false,
                filter_inputs: Vec::new(),
            });
            uses.len() - 1
        });
        if index == MAX_TABLES {
            return uses;
        }
        uses[index].is_written |= op.action.is_write();
        uses[index].is_read |= !op.action.is_write();
        has_filter |= op.filter().is_some();
    }
    if has_filter {
        trace_filters(graph, &mut uses);
    }
    uses
}

/// Whether each element of its operands has a place of its own in its result.
fn keeps_rows_in_place(op: &Op) -> bool {
    matches!(
        op,
        Op::Unary(_)
            | Op::BitwiseInvert(_)
            | Op::Classify(_)
            | Op::Relu(_)
            | Op::Rectifier(_)
            | Op::Arithmetic(_)
            | Op::Compare(_)
            | Op::Where(_)
            | Op::Clip(_)
            | Op::Copy(_)
            | Op::ToDtype(_)
            | Op::ToDevice(_)
            | Op::Bitcast(_)
            | Op::Reshape(_)
            | Op::Flatten(_)
            | Op::Unflatten(_)
            | Op::Squeeze(_)
            | Op::ExpandDims(_)
            | Op::Transpose(_)
            | Op::BroadcastTo(_)
            | Op::Join(_)
            | Op::Pad(_)
    )
}

fn trace_filters(graph: &Graph, uses: &mut [TableUse]) {
    let bit_of = |name: &Arc<str>| {
        let index = uses.iter().position(|each| each.name == *name);
        index.map_or(0, |index| 1u64 << index)
    };
    // For each value, the tables whose columns it depends on, and those whose filters take it row by row.
    let mut sources = vec![0u64; graph.value_count()];
    let mut filtered = vec![0u64; graph.value_count()];
    let mut outside = 0;
    for node in &graph.nodes {
        let mut tables = 0;
        (node.op).for_each_operand(|_, value| tables |= sources[value.index()]);
        if let Op::TableOp(op) = &node.op {
            let own = bit_of(&op.table);
            if let Some(filter) = op.filter() {
                outside |= own & !sources[filter.index()];
                filtered[filter.index()] |= own;
            }
            if matches!(op.action, TableAction::Column(_)) {
                tables |= own;
            }
        }
        for value in &node.results {
            sources[value.index()] = tables;
        }
    }
    for node in graph.nodes.iter().rev() {
        let tables = node.results.first().map_or(0, |x| filtered[x.index()]);
        match &node.op {
            Op::Create(Create {
                elements: Some(_),
                shape,
                ..
            }) if shape.iter().any(|size| size.fixed() != Some(1)) => outside |= tables,
            op if keeps_rows_in_place(op) => op.for_each_operand(|field, value| {
                if field != "like" {
                    filtered[value.index()] |= tables;
                }
            }),
            _ => {}
        }
    }
    for (index, each) in uses.iter_mut().enumerate() {
        each.has_outside_filter = outside >> index & 1 == 1;
        let is_taken = |&nth: &usize| filtered[graph.inputs[nth].value.index()] >> index & 1 == 1;
        each.filter_inputs = (0..graph.inputs.len()).filter(is_taken).collect();
    }
}

#[cfg(test)]
mod tests {
    use tenside_core::kernel::{BinaryFn, Metric};

    use super::*;
    use crate::ops::TableOp;
    use crate::{Dim, Value};

    fn column(graph: &mut Graph, table: &str) -> Value {
        graph.step(TableOp {
            table: table.into(),
            action: TableAction::Column("team".into()),
            tensors: Vec::new(),
            sizes: vec![Dim::Fixed(0), Dim::Fixed(i64::MAX)],
        })
    }

    /// How `docs` is used by a search with the filter that `build` makes from two parameters.
    fn filtering(build: fn(&mut Graph, [Value; 2]) -> Value) -> (bool, Vec<usize>) {
        let mut graph = Graph::default();
        let parameters = ["a", "b"].map(|name| graph.parameter(name));
        let search = TableOp {
            table: "docs".into(),
            action: TableAction::Search {
                column: "vector".into(),
                metric: Metric::Dot,
                is_approximate: false,
            },
            tensors: vec![parameters[0], build(&mut graph, parameters)],
            sizes: vec![Dim::Fixed(1)],
        };
        graph.add(search, &[""; 2], &Default::default()).unwrap();
        let uses = table_uses(&graph);
        let docs = uses.into_iter().find(|each| &*each.name == "docs").unwrap();
        (docs.has_outside_filter, docs.filter_inputs)
    }

    #[test]
    fn a_filter_is_traced_to_its_own_table_and_to_the_inputs_that_it_takes_row_by_row() {
        assert_eq!(filtering(|_, [_, b]| b), (true, vec![1]));
        assert_eq!(filtering(|graph, _| column(graph, "other")), (true, vec![]));
        let mixed = |graph: &mut Graph, [a, b]: [Value; 2]| {
            let team = column(graph, "docs");
            let product = graph.matmul(team, a);
            graph.binary(BinaryFn::Add, product, b)
        };
        assert_eq!(filtering(mixed), (false, vec![1]));
    }
}
