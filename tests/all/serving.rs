//! Live serving, with emulated workers that answer with their input plus one.

mod faults;
mod lifecycle;
mod requests;
mod servers;
mod updates;
