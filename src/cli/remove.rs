//! `tenside rm`

use super::Outcome;
use super::output::{counted, print_json, print_line};
use super::remote::Remote;
use crate::proto::ReleaseRequest;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tenside rm shared/search
  tenside rm --prefix shared/minilm/")]
pub(super) struct Remove {
    /// Names to release; unknown ones are ignored
    #[arg(value_name = "NAME", required_unless_present = "prefix")]
    names: Vec<String>,

    /// Also release every name that starts with this
    #[arg(long)]
    prefix: Option<String>,

    #[command(flatten)]
    remote: Remote,
}

impl Remove {
    pub(super) async fn execute(self) -> Outcome {
        let request = ReleaseRequest {
            names: self.names,
            prefix: self.prefix,
            ..ReleaseRequest::default()
        };
        let reply = self.remote.connect().await?.release(request).await?;
        match reply.released_count {
            _ if self.remote.json => print_json(&reply),
            count => print_line(format!("released {}", counted(count, "name"))),
        }
    }
}
