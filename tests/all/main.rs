//! The tests that need only cargo and a C compiler, linked as one program to save time.

#![cfg(test)]

mod authoring;
mod backend;
mod batch_scripts;
mod budgets;
mod capacity;
mod clock;
mod colocation;
mod comparing;
mod containment;
mod corrections;
mod dashboard;
mod discovery;
mod draining;
mod explaining;
mod exporting;
mod faults;
mod forecasts;
mod foreground;
mod freezing;
mod generating;
mod hot_loading;
mod inspecting;
mod installing;
mod interactive;
mod jobs;
mod layers;
mod limits;
mod loading;
mod lucid;
mod mistakes;
mod operating;
mod output;
mod parameters;
mod parsers;
mod pickyman;
mod pods;
mod preemption;
mod preflight;
mod profiling;
mod reference;
mod replay;
mod resources;
mod restart;
mod retention;
mod scenarios;
mod serving;
mod shadow;
mod site_rules;
mod slurm_commands;
mod stopping;
#[doc(hidden)]
#[path = "../support/mod.rs"]
pub mod support;
mod swapping;
mod sweeps;
mod tenants;
mod terminal;
mod traces;
mod usage;
mod wasi;
