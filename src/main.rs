//! The `tenside` command.

fn main() -> std::process::ExitCode {
    tenside::cli::main()
}
