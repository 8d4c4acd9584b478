//! `hotberth compare` and `hotberth tune`
