//! The tests that need more than cargo: minutes, public data, root, a browser, a registry, QEMU,
//! PyTorch or ONNX Runtime. `.ci/run` provides those, and each test fails without them.

#![cfg(test)]

mod authors;
mod browser {
    mod chromium;
    mod jobs;
    mod metrics;
    mod pages;
}
mod crashes;
mod data {
    mod capacity;
    mod colocation;
    mod forecasts;
    mod h100;
    mod mixed;
    mod recordings;
    mod traces;
    mod uninterrupted;
    mod urgent;
    mod venus;
}
mod guest;
mod load;
mod long {
    mod capacity;
    mod conformance;
    mod defaults;
    mod demo;
    mod listing;
    mod manual;
    mod policies;
    mod queues;
    mod released;
    mod service_owners;
    mod simulator;
}
mod overuse;
mod packages;
mod packaging;
mod pytorch;
mod registry;
mod root {
    mod accounts;
    mod disk;
    mod interactive;
    mod isolation;
    mod namespace;
    mod network;
    mod resources;
    mod serving;
    mod systemd;
    mod users;
}
mod serving;
#[doc(hidden)]
#[path = "../support/mod.rs"]
pub mod support;
mod workflows;
