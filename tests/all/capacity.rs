//! Serving without a daemon: the core, its policies and the file of services.

mod containment;
mod decisions;
mod lifecycle;
mod placer;
mod rig;
mod services;
