//! `hotberth logs`

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use nix::sys::stat::fstat;

use super::Connection;
use super::wait::across_restarts;
use crate::api::Job;
use crate::model::JobId;
use crate::node::protocol::Program;

const POLL: Duration = Duration::from_millis(100);
const CHUNK_BYTES: u64 = 1 << 20;

#[derive(Args)]
pub struct Options {
    id: JobId,
    /// Keep printing until the job ends
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(Options { id, follow, connection }: &Options) -> Result<()> {
    let client = connection.client()?;
    let program: Program = client.get(&format!("/v1/jobs/{id}/program"))?;
    let read = |offset| match &program.log {
        Some(path) => read_file(path.as_path(), offset)
            .with_context(|| format!("cannot read {}", path.as_path().display())),
        None => {
            Ok(across_restarts(|| client.get_bytes(&format!("/v1/jobs/{id}/log?offset={offset}")))?
                .into())
        }
    };
    let mut offset = 0;
    loop {
        // Asked before reading, so that the job's last words are not missed.
        let is_last = !follow
            || across_restarts(|| client.get::<Job>(&format!("/v1/jobs/{id}")))?.state.has_ended();
        while let chunk = read(offset)?
            && !chunk.is_empty()
        {
            super::output::write(&chunk)?;
            offset += chunk.len() as u64;
        }
        if is_last {
            return Ok(());
        }
        std::thread::sleep(POLL);
    }
}

fn read_file(path: &Path, offset: u64) -> Result<Vec<u8>> {
    let mut chunk = Vec::new();
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(chunk),
        metadata => ensure!(metadata?.is_file(), "it is not a regular file"),
    }
    let mut file = File::open(path)?;
    let (log, output) = (fstat(&file)?, fstat(std::io::stdout())?);
    ensure!(
        (log.st_dev, log.st_ino) != (output.st_dev, output.st_ino),
        "it is also where this output goes"
    );
    file.seek(SeekFrom::Start(offset))?;
    file.take(CHUNK_BYTES).read_to_end(&mut chunk)?;
    Ok(chunk)
}
