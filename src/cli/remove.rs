//! `tenside rm`

use super::Outcome;
use super::output::{print_json, print_table};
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
            1 => print_table([["released 1 name".into()]]),
            count => print_table([[format!("released {count} names")]]),
        }
    }
}
