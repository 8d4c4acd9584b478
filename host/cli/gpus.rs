//! `hotberth gpus`

use anyhow::Result;
use clap::Args;

use super::Connection;
use super::output::{Format, list, or_dash};
use crate::api::Gpu;
use crate::node::health::Health;
use crate::text::table;

#[derive(Args)]
pub struct Options {
    /// Hand this GPU out although something else holds it now (admins only; lasts until the daemon stops)
    #[arg(long, value_name = "GPU")]
    ignore: Option<usize>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    format: Format,
}

pub fn run(options: &Options) -> Result<()> {
    let client = options.connection.client()?;
    let gpus: Vec<Gpu> = match options.ignore {
        Some(index) => client.post(&format!("/v1/gpus/{index}/ignore"), &())?,
        None => client.get("/v1/gpus")?,
    };
    options.format.print(&gpus, |gpus| listing(gpus))
}

fn listing(gpus: &[Gpu]) -> String {
    let rows = gpus.iter().map(|gpu| {
        let state = match (&gpu.health, gpu.jobs.is_empty()) {
            (Health::Ready, true) if gpu.serving => "serving",
            (Health::Ready, true) => "free",
            (Health::Ready, false) => "busy",
            (Health::Lost { .. }, _) => "lost",
            (Health::Foreign { .. }, _) => "foreign",
            (Health::Quarantined { .. }, _) => "quarantined",
        };
        [
            gpu.index.to_string(),
            gpu.model.clone(),
            state.into(),
            or_dash(Some(list(&gpu.jobs)).filter(|jobs| !jobs.is_empty())),
            or_dash(gpu.gpu_percent.map(|percent| format!("{percent}%"))),
            format!(
                "{} / {}",
                or_dash(gpu.used_mib.map(|used| used.0)),
                gpu.memory_mib.map_or("unknown".into(), |all| all.to_string())
            ),
            gpu.uuid.clone(),
        ]
    });
    let remarks = gpus.iter().filter_map(|Gpu { index, health, .. }| match health {
        Health::Ready => None,
        Health::Lost { .. } => {
            Some(format!("\nGPU {index} is {health}. It takes no jobs until it answers again."))
        }
        _ => Some(format!(
            "\nGPU {index} is {health}. To hand it out anyway: hotberth gpus --ignore {index}"
        )),
    });
    let remarks: String = remarks.collect();
    table(["GPU", "MODEL", "STATE", "JOBS", "USE", "MEMORY", "UUID"], rows)
        + if remarks.is_empty() { "" } else { "\n" }
        + &remarks
}
