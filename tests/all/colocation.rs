//! Cores and bandwidth: on this machine, and in the simulator.

mod cores;
mod resctrl;
mod simulated;
