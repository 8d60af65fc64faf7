//! `tenside ls`

use super::Outcome;
use super::output::print_names;
use super::remote::{Remote, list_all};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tenside ls
  tenside ls shared/minilm/ --json")]
pub(super) struct List {
    /// Only names that start with this
    #[arg(default_value = "", hide_default_value = true)]
    prefix: String,

    #[command(flatten)]
    remote: Remote,
}

impl List {
    pub(super) async fn execute(self) -> Outcome {
        print_names(
            &list_all(&self.remote.connect().await?, &self.prefix).await?,
            self.remote.json,
        )
    }
}
