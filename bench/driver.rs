//! Times calls from the Rust client, for the benchmark in this folder.
//!
//! Each line of input is an order: a kind of work, and for how many seconds to repeat it. Each line
//! of output is the seconds that the repeats took.

mod fma_peak;

use std::error::Error;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use prost::Message;
use serde::Deserialize;
use tenside::client::Client;
use tenside::proto::{LoadRequest, RunRequest};
use tokio::sync::Mutex;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::interval;
use tonic::transport::Endpoint;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ARRAY: &str = "shared/array";
const CALLERS: usize = 64;

#[derive(Deserialize)]
struct Order {
    work: Work,
    seconds: f64,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Work {
    /// Encoded requests in hex, with commas between. They are sent in turn, and timed together.
    Run(String),
    /// One such request, from many callers at once.
    Crowd(String),
    /// Such requests with commas between, each from a caller of its own, all at once.
    Callers(String),
    /// `ROWS,CALLERS,PER_SECOND,REQUEST`: each call of the request gets a random `key` below `ROWS`. With
    /// 0 for a rate, callers do not pause.
    Upsert(String),
    /// The server's address, whose health as many callers check.
    Health(String),
    Load(String),
    /// The path of a file of f32, which is the same in every order.
    Upload(String),
    Download(String),
    /// A number of threads, which do multiply-adds in this process. The time is that of one.
    Fma(String),
}

/// Does the work at least once. Checking its answer, and freeing that, are not timed.
async fn repeat<T>(
    seconds: f64,
    work: impl AsyncFn() -> std::result::Result<T, tenside::client::Error>,
    is_right: impl Fn(T) -> bool,
) -> Result<Vec<f64>> {
    let (began, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || began.elapsed().as_secs_f64() < seconds {
        let start = Instant::now();
        let answer = work().await?;
        times.push(start.elapsed().as_secs_f64());
        if !is_right(answer) {
            return Err("the server gave a wrong answer".into());
        }
    }
    Ok(times)
}

/// Has each caller repeat its work, and gives the time that passed for each call.
async fn crowd<W, F, E>(seconds: f64, works: impl IntoIterator<Item = W>) -> Result<Vec<f64>>
where
    W: Fn() -> F + Send + 'static,
    F: Future<Output = std::result::Result<(), E>> + Send,
    E: Error + Send + 'static,
{
    let (began, mut callers) = (Instant::now(), JoinSet::new());
    for work in works {
        callers.spawn(async move {
            let mut calls = 0u32;
            while began.elapsed().as_secs_f64() < seconds {
                work().await?;
                calls += 1;
            }
            Ok::<_, E>(calls)
        });
    }
    let mut calls = 0;
    for count in callers.join_all().await {
        calls += count?;
    }
    Ok(vec![began.elapsed().as_secs_f64() / f64::from(calls)])
}

/// Kept between orders, so that reading it does not come between a turn's repeats.
fn read_array(path: &str) -> &'static [f32] {
    static READ: OnceLock<Vec<f32>> = OnceLock::new();
    READ.get_or_init(|| bytemuck::pod_collect_to_vec(&std::fs::read(path).expect("the array")))
}

fn decode_all(list: &str) -> Result<Vec<RunRequest>> {
    let decode = |hex| Ok(RunRequest::decode(&hex::decode(hex)?[..])?);
    list.split(',').map(decode).collect()
}

async fn run_crowd(client: &Client, seconds: f64, requests: Vec<RunRequest>) -> Result<Vec<f64>> {
    let work = |request: RunRequest| {
        let client = client.clone();
        move || {
            let (client, request) = (client.clone(), request.clone());
            async move { client.run(request).await.map(drop) }
        }
    };
    crowd(seconds, requests.into_iter().map(work)).await
}

async fn upsert(client: &Client, seconds: f64, order: &str) -> Result<Vec<f64>> {
    let [rows, callers, per_second, request] = order.split(',').collect::<Vec<_>>()[..] else {
        return Err("an upsert's order has four parts".into());
    };
    let rows: i64 = rows.parse()?;
    let request = decode_all(request)?.remove(0);
    let pause = Duration::try_from_secs_f64(1.0 / per_second.parse::<f64>()?);
    let ticks = pause
        .ok()
        .map(|pause| Arc::new(Mutex::new(interval(pause))));
    let client = client.clone();
    let work = move || {
        let client = client.clone();
        let ticks = ticks.clone();
        let mut request = request.clone();
        let key = fastrand::i64(0..rows).to_le_bytes();
        request.inputs.entry("key".into()).or_default().data = key.to_vec().into();
        async move {
            if let Some(ticks) = ticks {
                ticks.lock().await.tick().await;
            }
            client.run(request).await.map(drop)
        }
    };
    crowd(seconds, std::iter::repeat_n(work, callers.parse()?)).await
}

async fn carry_out(client: &Client, Order { work, seconds }: Order) -> Result<Vec<f64>> {
    match work {
        Work::Run(list) => {
            let requests = decode_all(&list)?;
            let run_all = async || {
                let mut last = None;
                for request in &requests {
                    last = Some(client.run(request.clone()).await?);
                }
                Ok(last)
            };
            repeat(seconds, run_all, |_| true).await
        }
        Work::Crowd(hex) => {
            let request = RunRequest::decode(&hex::decode(hex)?[..])?;
            run_crowd(client, seconds, vec![request; CALLERS]).await
        }
        Work::Callers(list) => run_crowd(client, seconds, decode_all(&list)?).await,
        Work::Upsert(order) => upsert(client, seconds, &order).await,
        Work::Health(address) => {
            let health = HealthClient::new(Endpoint::try_from(address)?.connect().await?);
            let check = move || {
                let mut health = health.clone();
                async move { health.check(HealthCheckRequest::default()).await.map(drop) }
            };
            crowd(seconds, std::iter::repeat_n(check, CALLERS)).await
        }
        Work::Load(hex) => {
            let request = LoadRequest::decode(&hex::decode(hex)?[..])?;
            repeat(
                seconds,
                async || client.load(request.clone()).await,
                |_| true,
            )
            .await
        }
        Work::Upload(path) => {
            let array = read_array(&path);
            repeat(
                seconds,
                async || client.upload(ARRAY, &[array.len()], array).await,
                |_| true,
            )
            .await
        }
        Work::Download(path) => {
            let array = read_array(&path);
            repeat(
                seconds,
                async || client.download::<f32>(ARRAY).await,
                |(_, got)| got == array,
            )
            .await
        }
        Work::Fma(threads) => {
            let time = fma_peak::seconds_per_multiply_add(threads.parse()?, seconds);
            Ok(vec![time.ok_or("this CPU has no vector FMA")?])
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let address = std::env::args().nth(1).ok_or("give the server's address")?;
    let client = Client::connect(&address).await?;
    // Another thread waits for orders, so that the connection answers the server's pings meanwhile.
    while let Some(line) = spawn_blocking(|| std::io::stdin().lines().next()).await? {
        let times = carry_out(&client, serde_json::from_str(&line?)?).await?;
        println!("{}", serde_json::to_string(&times)?);
    }
    Ok(())
}
