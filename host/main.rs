//! The `hotberth` program.

fn main() -> std::process::ExitCode {
    hotberth::cli::main()
}
