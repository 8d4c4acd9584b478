//! Cluster files: the nodes and tenants of a simulation.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::model::{Capabilities, Gpu, Mib, Node, NodeId, Tenant};

const MAX_NODES: u64 = 100_000;
const MAX_GPUS_PER_NODE: u32 = 128;

#[derive(Clone, Debug)]
pub struct Layout {
    pub nodes: Vec<Node>,
    pub tenants: Vec<Tenant>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    nodes: Vec<NodeGroup>,
    #[serde(default)]
    tenants: Vec<Tenant>,
}

/// Nodes that are alike.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeGroup {
    pub name: String,
    #[serde(default = "one")]
    pub count: u32,
    pub gpus: u32,
    pub gpu_model: Option<String>,
    pub gpu_memory_mib: Option<Mib>,
    pub cpus: Option<u32>,
    pub mem_bw_gbs: Option<f64>,
    pub reserved_for: Option<String>,
    #[serde(default)]
    pub labels: Vec<String>,
}

fn one() -> u32 {
    1
}

impl Layout {
    pub fn read(path: &Path) -> Result<Self> {
        let File { nodes, tenants } = crate::files::read_toml(path)?;
        Self::new(&nodes, tenants).with_context(|| path.display().to_string())
    }

    pub fn new(groups: &[NodeGroup], tenants: Vec<Tenant>) -> Result<Self> {
        let count: u64 = groups.iter().map(|group| u64::from(group.count)).sum();
        ensure!(
            (1..=MAX_NODES).contains(&count),
            "the [[nodes]] tables describe {count} nodes; there must be from 1 to {MAX_NODES}"
        );
        Tenant::check_all(&tenants).map_err(anyhow::Error::msg)?;
        let (mut names, mut nodes) = (BTreeSet::new(), Vec::new());
        for group in groups {
            let name = &group.name;
            ensure!(
                names.insert(name),
                "two [[nodes]] tables are named `{name}`; rename one, or raise its `count`"
            );
            let plain = !name.is_empty()
                && !name.contains(|c: char| c.is_whitespace() || c.is_control() || c == ':');
            ensure!(plain, "the node name `{name}` must be a word without spaces or colons");
            ensure!(
                group.gpus <= MAX_GPUS_PER_NODE,
                "nodes `{name}`: `gpus` is per node, and at most {MAX_GPUS_PER_NODE}"
            );
            ensure!(
                group.mem_bw_gbs.is_none_or(|gbs| gbs > 0.0 && gbs.is_finite()),
                "nodes `{name}`: `mem_bw_gbs` must be above 0"
            );
            for number in 0..group.count {
                nodes.push(group.node(NodeId(nodes.len() as u32), number));
            }
        }
        Ok(Self { nodes, tenants })
    }

    /// A handful of identical nodes.
    pub fn uniform(count: u32, gpus: u32) -> Self {
        let group = NodeGroup { name: "node".into(), gpus, ..NodeGroup::default() };
        Self {
            nodes: (0..count).map(|number| group.node(NodeId(number), number)).collect(),
            tenants: Vec::new(),
        }
    }
}

impl NodeGroup {
    fn node(&self, id: NodeId, number: u32) -> Node {
        let model = self.gpu_model.clone().unwrap_or_else(|| "simulated".into());
        Node {
            id,
            name: format!("{}-{number}", self.name),
            gpus: vec![Gpu { model, memory: self.gpu_memory_mib, ready: true }; self.gpus as usize],
            cpus: self.cpus,
            reserved_for: self.reserved_for.clone(),
            labels: self.labels.clone(),
            capabilities: Capabilities {
                restart: true,
                checkpoint: true,
                freeze: true,
                share: true,
                profile: true,
                ..Capabilities::default()
            },
            attributes: self
                .mem_bw_gbs
                .iter()
                .map(|gbs| ("mem_bw_gbs".into(), gbs.to_string()))
                .collect(),
        }
    }
}
