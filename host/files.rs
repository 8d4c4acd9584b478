//! Reads the text files that users write, however their editor saved them.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use encoding_rs::{Encoding, WINDOWS_1252};
use serde::de::DeserializeOwned;

/// UTF-8, UTF-16 with its mark, or Windows-1252. Every line ends in a plain newline.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = match Encoding::for_bom(&bytes) {
        Some((encoding, _)) => encoding.decode(&bytes).0.into_owned(),
        None => String::from_utf8(bytes)
            .unwrap_or_else(|error| WINDOWS_1252.decode(error.as_bytes()).0.into_owned()),
    };
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    toml::from_str(&read_text(path)?)
        .map_err(|error| anyhow!("{}: {}", path.display(), error.to_string().trim_end()))
}
