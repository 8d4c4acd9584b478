//! Reads the daemon's own log files, a piece at a time.

use std::io::{ErrorKind, SeekFrom};
use std::path::Path;

use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncSeekExt};

use super::Failure;

const CHUNK_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Position {
    #[serde(default)]
    offset: u64,
}

/// A log that is not there yet is empty.
pub async fn read_log(path: &Path, Position { offset }: Position) -> Result<Vec<u8>, Failure> {
    let mut chunk = Vec::new();
    let read = async {
        let mut file = tokio::fs::File::open(path).await?;
        file.seek(SeekFrom::Start(offset.min(file.metadata().await?.len()))).await?;
        file.take(CHUNK_BYTES).read_to_end(&mut chunk).await
    };
    match read.await {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(anyhow::anyhow!("cannot read the log: {error}").into())
        }
        _ => Ok(chunk),
    }
}
