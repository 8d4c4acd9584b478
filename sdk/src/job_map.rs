//! A map from job ids whose lookups cost the same however long the queue is.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use crate::JobId;

/// What a policy knows of each job, in no particular order. With thousands of jobs, a lookup takes a
/// fraction of the fuel that one in a `BTreeMap` does.
///
/// ```
/// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
/// let mut first_seen = JobMap::default();
/// first_seen.insert(narrow.id, round.now());
/// assert_eq!(first_seen.get(&wide.id), None);
/// # });
/// ```
pub type JobMap<V> = HashMap<JobId, V, BuildHasherDefault<JobHasher>>;

/// Fibonacci hashing, which is enough because the host chooses the ids.
#[doc(hidden)]
#[derive(Default)]
pub struct JobHasher(u64);

/// This is 2^64 divided by the golden ratio.
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

impl Hasher for JobHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    #[inline]
    fn write_u64(&mut self, id: u64) {
        self.0 = (self.0 ^ id).wrapping_mul(MULTIPLIER);
    }

    /// The product's upper half is the better mixed, and a table in the sandbox reads only the lower.
    #[inline]
    fn finish(&self) -> u64 {
        self.0.rotate_left(32)
    }
}
