//! Times calls from the Rust client, for the benchmark in this folder.
//!
//! Each line of input is an order: a kind of work, and for how many seconds to repeat it. Each line
//! of output is the seconds that the repeats took.

use std::error::Error;
use std::sync::OnceLock;
use std::time::Instant;

use prost::Message;
use serde::Deserialize;
use tenside::client::Client;
use tenside::proto::{LoadRequest, RunRequest};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ARRAY: &str = "shared/array";

#[derive(Deserialize)]
struct Order {
    work: Work,
    seconds: f64,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Work {
    /// An encoded request, in hex.
    Run(String),
    Load(String),
    /// The path of a file of f32, which is the same in every order.
    Upload(String),
    Download(String),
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

/// Kept between orders, so that reading it does not come between a turn's repeats.
fn read_array(path: &str) -> &'static [f32] {
    static READ: OnceLock<Vec<f32>> = OnceLock::new();
    READ.get_or_init(|| bytemuck::pod_collect_to_vec(&std::fs::read(path).expect("the array")))
}

async fn carry_out(client: &Client, Order { work, seconds }: Order) -> Result<Vec<f64>> {
    match work {
        Work::Run(hex) => {
            let request = RunRequest::decode(&hex::decode(hex)?[..])?;
            repeat(
                seconds,
                async || client.run(request.clone()).await,
                |_| true,
            )
            .await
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
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let address = std::env::args().nth(1).ok_or("give the server's address")?;
    let client = Client::connect(&address).await?;
    for line in std::io::stdin().lines() {
        let times = carry_out(&client, serde_json::from_str(&line?)?).await?;
        println!("{}", serde_json::to_string(&times)?);
    }
    Ok(())
}
