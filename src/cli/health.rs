//! `tenside health`

use std::io::{self, Write};
use std::time::Duration;

use super::Outcome;
use super::remote::Remote;

#[derive(clap::Args)]
#[command(after_help = "\
It works on the monitoring port too. The standard health service there, and on the main ports, knows
the empty name, tenside.v1.TensorService and inference.GRPCInferenceService.

Examples:
  tenside health
  tenside health --timeout 1s")]
pub(super) struct Health {
    /// How long to wait for the answer
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = humantime::parse_duration)]
    timeout: Duration,

    #[command(flatten)]
    remote: Remote,
}

impl Health {
    pub(super) async fn execute(self) -> Outcome {
        let asking = async { Outcome::Ok(self.remote.connect().await?.is_serving().await?) };
        let Ok(is_serving) = tokio::time::timeout(self.timeout, asking).await else {
            return Err(
                io::Error::other(format!("there was no answer within {:?}", self.timeout)).into(),
            );
        };
        if !is_serving? {
            return Err(io::Error::other(
                "the server is starting, shutting down, or has lost a GPU",
            )
            .into());
        }
        let answer = if self.remote.json {
            r#"{"status": "SERVING"}"#
        } else {
            "serving"
        };
        Ok(writeln!(io::stdout(), "{answer}")?)
    }
}
