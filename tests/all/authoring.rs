//! The commands for policy authors, as far as they need no WebAssembly toolchain.

mod mistakes;
mod projects;
mod reference;
mod snapshots;
