//! The tests that need more than cargo: public data, root, PyTorch or ONNX Runtime. `.ci/run` provides those, and
//! each test fails without them.

#![cfg(test)]

mod authors;
mod data {
    mod capacity;
    mod colocation;
    mod h100;
    mod recordings;
    mod traces;
    mod urgent;
    mod venus;
}
mod pytorch;
mod root {
    mod namespace;
    mod network;
    mod resources;
    mod users;
}
mod serving;
#[doc(hidden)]
#[path = "../support/mod.rs"]
pub mod support;
