//! Reading traces of other systems.
