//! The serving core and its simulator.
