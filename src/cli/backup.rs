//! `tenside backup`

use std::io::Write;
use std::path::PathBuf;

use super::Outcome;
use super::output::{counted, print_line, size};
use super::remote::Remote;

#[derive(clap::Args)]
#[command(after_help = "\
The copy is of one moment, while writers go on. It has no sessions, and nothing that --preload or
--model bound. The token needs the role `write`.

A backup that fails leaves the file tenside.unfinished-backup, and no server starts from that folder.
Delete the folder before trying again. --json gives `nameCount` and `sizeBytes`.

Examples:
  tenside backup backups/monday
  tenside backup s3://models/tenside
  tenside backup /mnt/copy --server unix:///run/tenside.sock")]
pub(super) struct Backup {
    /// A folder that is missing or empty, or such a place for replicas: s3://BUCKET/PREFIX or file:///FOLDER
    folder: PathBuf,

    #[command(flatten)]
    remote: Remote,
}

impl Backup {
    pub(super) async fn execute(self) -> Outcome {
        let backup = self.remote.connect().await?.backup(&self.folder).await?;
        if self.remote.json {
            // Protobuf's JSON, which the other commands print, has 64-bit integers as strings.
            let json = serde_json::json!({
                "nameCount": backup.name_count.to_string(),
                "sizeBytes": backup.size_bytes.to_string(),
            });
            return Ok(writeln!(std::io::stdout(), "{json:#}")?);
        }
        print_line(format!(
            "copied {}, {}, to {}",
            counted(backup.name_count, "name"),
            size(backup.size_bytes),
            self.folder.display()
        ))
    }
}
