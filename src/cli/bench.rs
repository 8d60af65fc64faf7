//! `tenside bench`

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::num::NonZero;
use std::time::{Duration, Instant};

use super::Outcome;
use super::inputs::Inputs;
use super::output::print_table;
use super::remote::Remote;
use super::workload::{Work, Workload};

#[derive(clap::Args)]
#[command(after_help = "\
Every answer is checked, except those of --program. The command fails if a call did. --json gives a list with
each one's `work`, `calls`, `callsPerSecond`, `p50Ms`, `p90Ms`, `p99Ms`, and `errors` by reason.

Examples:
  tenside bench
  tenside bench --program shared/embed --text texts=hello
  tenside bench matmul --size 1024 --concurrency 2 --duration 30s")]
pub(super) struct Bench {
    /// What each caller does, in turn
    #[arg(value_enum, default_values = ["call", "matmul", "upload", "download"])]
    work: Vec<Work>,

    /// Call this stored program instead; the inputs that are not given are made up from its signature
    #[arg(long, value_name = "NAME", conflicts_with_all = ["work", "size"])]
    program: Option<String>,

    #[command(flatten)]
    inputs: Inputs,

    /// How long to go on
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = humantime::parse_duration)]
    duration: Duration,

    /// Callers, each with a connection and a session of its own
    #[arg(long, value_name = "COUNT", default_value = "8")]
    concurrency: NonZero<u16>,

    /// The side of the f32 matrix that is multiplied, uploaded and downloaded
    #[arg(long, value_name = "COUNT", default_value = "512", value_parser = clap::value_parser!(u16).range(1..=16384))]
    size: u16,

    /// Where the sessions' tensors go [default: the server's]
    #[arg(long)]
    device: Option<String>,

    #[command(flatten)]
    remote: Remote,
}

#[derive(Default)]
struct Tally {
    milliseconds: Vec<f32>,
    /// The number of errors for each reason.
    errors: BTreeMap<String, u64>,
}

/// The results for one kind of work. Its JSON keys are camelCase, as in the other commands' output.
#[derive(serde::Serialize)]
#[serde(rename_all = "camelCase")]
struct Summary {
    work: Work,
    calls: usize,
    calls_per_second: f64,
    p50_ms: Option<f32>,
    p90_ms: Option<f32>,
    p99_ms: Option<f32>,
    errors: BTreeMap<String, u64>,
}

/// Makes calls until `end`, and returns one tally for each entry of `works`.
async fn call_until(end: Instant, workload: Workload, works: Vec<Work>) -> Vec<Tally> {
    let mut tallies: Vec<_> = works.iter().map(|_| Tally::default()).collect();
    while Instant::now() < end {
        for (&work, tally) in works.iter().zip(&mut tallies) {
            match workload.time(work).await {
                Ok(time) => tally.milliseconds.push(time.as_secs_f32() * 1e3),
                Err(reason) => *tally.errors.entry(reason).or_default() += 1,
            }
        }
    }
    workload.close().await;
    tallies
}

fn summarise<'a>(work: Work, tallies: impl Iterator<Item = &'a Tally>, seconds: f64) -> Summary {
    let mut times = Vec::new();
    let mut errors = BTreeMap::new();
    for tally in tallies {
        times.extend(&tally.milliseconds);
        for (reason, count) in &tally.errors {
            *errors.entry(reason.clone()).or_default() += count;
        }
    }
    times.sort_unstable_by(f32::total_cmp);
    let [p50_ms, p90_ms, p99_ms] =
        [50, 90, 99].map(|percent| times.get(times.len() * percent / 100).copied());
    let calls = times.len();
    let calls_per_second = times.len() as f64 / seconds;
    Summary {
        work,
        calls,
        calls_per_second,
        p50_ms,
        p90_ms,
        p99_ms,
        errors,
    }
}

fn row(summary: &Summary) -> [String; 7] {
    let time = |time: Option<f32>| time.map_or("-".into(), |time| format!("{time:.3}"));
    let errors = summary
        .errors
        .iter()
        .map(|(reason, count)| format!("{count} {reason}"));
    [
        format!("{:?}", summary.work).to_lowercase(),
        summary.calls.to_string(),
        format!("{:.0}", summary.calls_per_second),
        time(summary.p50_ms),
        time(summary.p90_ms),
        time(summary.p99_ms),
        errors.collect::<Vec<_>>().join(", "),
    ]
}

impl Bench {
    pub(super) async fn execute(mut self) -> Outcome {
        let device = self.device.clone().unwrap_or_default();
        let mut call = None;
        if let Some(name) = &self.program {
            let client = self.remote.connect().await?;
            let mut request = self.inputs.call_of(&client, name).await?;
            request.device.clone_from(&device);
            // A request that can never succeed gets its message, and not a count of errors.
            client.run(request.clone()).await?;
            call = Some(Box::new(request));
            self.work = vec![Work::Program];
        } else if !self.inputs.is_empty() {
            return Err(io::Error::other("inputs need --program").into());
        }
        let mut workloads = Vec::new();
        for _ in 0..self.concurrency.get() {
            let client = self.remote.connect().await?;
            workloads.push(match &call {
                Some(request) => Workload::Program(Box::new(client), request.clone()),
                None => Workload::new(&client, device.clone(), self.size.into()).await?,
            });
        }
        let start = Instant::now();
        let end = start
            .checked_add(self.duration)
            .ok_or_else(|| io::Error::other("--duration is too long"))?;
        let callers = workloads
            .into_iter()
            .map(|workload| tokio::spawn(call_until(end, workload, self.work.clone())));
        let tallies = futures_util::future::try_join_all(callers)
            .await
            .map_err(io::Error::other)?;
        let seconds = start.elapsed().as_secs_f64();
        let summary =
            |(nth, &work)| summarise(work, tallies.iter().map(|each| &each[nth]), seconds);
        let summaries: Vec<_> = self.work.iter().enumerate().map(summary).collect();

        if self.remote.json {
            writeln!(io::stdout(), "{:#}", serde_json::json!(summaries))?;
        } else {
            let head = [
                "WORK",
                "CALLS",
                "PER SECOND",
                "P50 MS",
                "P90 MS",
                "P99 MS",
                "ERRORS",
            ];
            print_table(
                [head.map(String::from)]
                    .into_iter()
                    .chain(summaries.iter().map(row)),
            )?;
        }
        match summaries
            .iter()
            .flat_map(|summary| summary.errors.values())
            .sum::<u64>()
        {
            0 => Ok(()),
            count => Err(io::Error::other(format!("{count} calls failed")).into()),
        }
    }
}
