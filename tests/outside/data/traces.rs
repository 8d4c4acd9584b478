//! Every public trace simulates.
