//! `tenside completions`

use std::io::Write;

use clap_complete::Shell;

use super::Outcome;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  source <(tenside completions bash)
  tenside completions zsh > ~/.zfunc/_tenside
  tenside completions fish > ~/.config/fish/completions/tenside.fish")]
pub(super) struct Completions {
    /// The shell that will read the script
    shell: Shell,
}

impl Completions {
    pub(super) fn execute(self, mut command: clap::Command) -> Outcome {
        // The generator would panic on a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "tenside", &mut script);
        Ok(std::io::stdout().write_all(&script)?)
    }
}
