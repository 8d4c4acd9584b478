//! Memory traffic, as parts of a node's bandwidth.

use hotberth_sdk::{Capabilities, Cluster, NodeId, records};

use crate::site::can;

/// In GB/s; none unless the node also measures its traffic.
pub fn capacity(cluster: &Cluster, id: NodeId) -> Option<f64> {
    let measures = can(cluster, id, Capabilities::MEASURE_MEMORY);
    measures.then(|| cluster.node(id).attributes.amount("mem_bw_gbs"))?
}

/// The part of the bandwidth that is in use.
pub fn pressure(cluster: &Cluster, id: NodeId) -> Option<f64> {
    capacity(cluster, id).and_then(|capacity| Some(records::memory_traffic(id)? / capacity))
}
