//! Serving without a daemon: the core, its policies, the file of services and `hotberth capacity`.

mod command;
mod containment;
mod decisions;
mod lifecycle;
mod placer;
mod rig;
mod services;
