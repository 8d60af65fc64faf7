//! `tenside profile`

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;

use serde_json::{Value, json};
use tenside_formats::{file_error, in_file};

use super::Outcome;
use super::inputs::Inputs;
use super::output::{counted, print_line, print_rows};
use super::remote::Remote;
use crate::proto::KernelTime;

#[derive(clap::Args)]
#[command(after_help = "\
The program really runs each time, so its writes to tables commit. A kernel that joins several steps
has the last one's number, op and label. Pictures cannot be made up, so give them with --bytes.

Examples:
  tenside profile shared/detector --dim batch=8
  tenside profile shared/embed --text texts=hello --trace embed.json")]
pub(super) struct Profile {
    /// A stored program; the inputs that are not given are made up from its signature
    name: String,

    #[command(flatten)]
    inputs: Inputs,

    /// How many runs to average, after one that warms up
    #[arg(long, value_name = "COUNT", default_value = "5")]
    runs: NonZero<u16>,

    /// How many of the slowest rows to print
    #[arg(
        long,
        value_name = "COUNT",
        default_value = "20",
        conflicts_with = "json"
    )]
    top: usize,

    /// Write the last run as a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    #[command(flatten)]
    remote: Remote,
}

/// The kernels that are alike, as those of a loop's trips are, with their sums over all runs.
struct Row {
    kernel: KernelTime,
    count: f64,
    seconds: f64,
}

fn seconds(duration: Option<prost_types::Duration>) -> f64 {
    duration.map_or(0.0, |time| {
        time.seconds as f64 + f64::from(time.nanos) / 1e9
    })
}

fn shapes(kernel: &KernelTime) -> String {
    match kernel.outputs.is_empty() {
        true => String::new(),
        false => format!(
            "{} -> {}",
            kernel.inputs.join(" "),
            kernel.outputs.join(" ")
        ),
    }
}

fn describe(kernel: &KernelTime) -> Value {
    json!({
        "step": kernel.step,
        "label": kernel.label,
        "op": kernel.op,
        "kernel": kernel.kernel,
        "shapes": shapes(kernel),
        "flops": kernel.flops,
    })
}

/// In the Trace Event Format, whose times are in microseconds.
fn trace_of(kernels: &[KernelTime]) -> Value {
    let event = |kernel: &KernelTime| {
        json!({
            "name": format!("{} {}", kernel.kernel, kernel.label).trim_end(),
            "ph": "X",
            "pid": 1,
            "tid": 1,
            "ts": seconds(kernel.start) * 1e6,
            "dur": seconds(kernel.duration) * 1e6,
            "args": describe(kernel),
        })
    };
    json!({ "traceEvents": Value::from_iter(kernels.iter().map(event)) })
}

impl Row {
    fn gigaflops(&self) -> Option<f64> {
        let flops = self.kernel.flops * self.count;
        (flops > 0.0 && self.seconds > 0.0).then(|| flops / self.seconds / 1e9)
    }
}

impl Profile {
    pub(super) async fn execute(self) -> Outcome {
        let client = self.remote.connect().await?;
        let mut request = self.inputs.call_of(&client, &self.name).await?;
        request.profile = true;
        let mut reply = client.run(request.clone()).await?;
        let mut rows = Vec::<Row>::new();
        let mut places = BTreeMap::new();
        for _ in 0..self.runs.get() {
            reply = client.run(request.clone()).await?;
            for kernel in &reply.kernel_times {
                let place = *places
                    .entry(describe(kernel).to_string())
                    .or_insert(rows.len());
                if place == rows.len() {
                    rows.push(Row {
                        kernel: kernel.clone(),
                        count: 0.0,
                        seconds: 0.0,
                    });
                }
                rows[place].count += 1.0;
                rows[place].seconds += seconds(kernel.duration);
            }
        }
        if reply.omitted_kernels > 0 {
            let omitted = counted(reply.omitted_kernels, "kernel");
            eprintln!("warning: the profile leaves out the last {omitted} of each run");
        }
        if let Some(path) = &self.trace {
            let written = std::fs::write(path, trace_of(&reply.kernel_times).to_string());
            in_file(path, written.map_err(file_error))?;
        }
        rows.sort_unstable_by(|a, b| b.seconds.total_cmp(&a.seconds));
        self.print(&rows)
    }

    fn print(&self, rows: &[Row]) -> Outcome {
        let runs = f64::from(self.runs.get());
        let total = rows.iter().fold(0.0, |sum, row| sum + row.seconds);
        let share = |row: &Row| row.seconds / total.max(f64::MIN_POSITIVE);
        let milliseconds = |seconds: f64| seconds / runs * 1e3;
        if self.remote.json {
            let object = |row: &Row| {
                let mut object = describe(&row.kernel);
                object["count"] = json!(row.count / runs);
                object["ms"] = json!(milliseconds(row.seconds));
                object["share"] = json!(share(row));
                object["gflopsPerSecond"] = json!(row.gigaflops());
                object
            };
            let list = Value::from_iter(rows.iter().map(object));
            return Ok(writeln!(io::stdout(), "{list:#}")?);
        }
        let head = [
            "STEP", "LABEL", "OP", "KERNEL", "COUNT", "MS", "SHARE", "GFLOP/S", "SHAPES",
        ];
        let mut lines = vec![head.map(String::from).to_vec()];
        for row in rows.iter().take(self.top) {
            let kernel = &row.kernel;
            lines.push(vec![
                kernel.step.map_or("-".into(), |step| step.to_string()),
                kernel.label.clone(),
                kernel.op.clone(),
                kernel.kernel.clone(),
                format!("{:.0}", row.count / runs),
                format!("{:.3}", milliseconds(row.seconds)),
                format!("{:.1}%", 100.0 * share(row)),
                (row.gigaflops()).map_or("-".into(), |rate| format!("{rate:.1}")),
                shapes(kernel),
            ]);
        }
        print_rows(lines)?;
        let all = counted(rows.len() as u64, "row");
        print_line(format!(
            "{:.3} ms for each run, in {all}",
            milliseconds(total)
        ))
    }
}
