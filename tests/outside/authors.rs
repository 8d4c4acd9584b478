//! Policies that are really built, with a WebAssembly toolchain and with componentize-py.

mod python;
mod rust;
mod tutorial;
