//! The `hotberth` program.

/// A simulation is mostly small allocations, and takes a sixth less time with this.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    hotberth::cli::main()
}
