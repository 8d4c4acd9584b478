//! Where a search starts: from what the owner's earlier jobs settled on, or from the paper's figures.

use std::collections::BTreeMap;

use hotberth_sdk::{Request, records};
use serde::{Deserialize, Serialize};

/// The paper takes the largest count ever, which one odd job would raise for good.
const RECENT: usize = 3;
/// Users choose categories freely, so these bound the blob.
const CATEGORY_CHARS: usize = 32;
const KINDS_PER_USER: usize = 64;

/// Attributes that make a job need fewer cores for each GPU, or more.
const HINTS: [(&str, i32); 3] = [("pipelined", -1), ("many_weights", -1), ("heavy_steps", 1)];

/// By user, least recently used first.
#[derive(Default, Serialize, Deserialize)]
pub struct History(BTreeMap<String, Vec<Kind>>);

#[derive(Serialize, Deserialize)]
struct Kind {
    category: Option<String>,
    gpus: u32,
    /// Oldest first.
    cores: Vec<u32>,
}

impl History {
    pub fn load() -> Self {
        records::blob().and_then(|blob| postcard::from_bytes(&blob).ok()).unwrap_or_default()
    }

    pub fn to_blob(&self) -> Option<Vec<u8>> {
        postcard::to_allocvec(self).ok()
    }

    pub fn record(&mut self, request: &Request, cores: u32) {
        let (category, gpus) = (category(request), request.gpus);
        let kinds = self.0.entry(request.user.clone()).or_default();
        let known = kinds.iter().position(|kind| kind.category == category && kind.gpus == gpus);
        let mut kind =
            known.map_or(Kind { category, gpus, cores: Vec::new() }, |at| kinds.remove(at));
        push_within(&mut kind.cores, cores, RECENT);
        push_within(kinds, kind, KINDS_PER_USER);
    }

    /// Jobs of the same size say most. Others are scaled, since demand grows with GPUs.
    pub fn recall(&self, request: &Request) -> Option<u32> {
        let (category, kinds) = (category(request), self.0.get(&request.user)?);
        let alike = kinds.iter().filter(|kind| category.is_none() || kind.category == category);
        let scaled = alike.filter_map(|kind| {
            let cores = kind.cores.iter().max()?.saturating_mul(request.gpus);
            Some((kind.gpus == request.gpus, cores.div_ceil(kind.gpus.max(1))))
        });
        scaled.max().map(|(_, cores)| cores)
    }
}

/// What the paper found a category to need.
pub fn typical(request: &Request) -> Option<u32> {
    let per_gpu = match category(request)?.as_str() {
        "cv" | "vision" => 3,
        "nlp" | "language" | "speech" => 5,
        _ => return None,
    };
    let hints = HINTS.iter().filter(|(name, _)| request.attributes.is_set(name));
    let per_gpu = hints.fold(per_gpu, |cores: u32, (_, more)| cores.saturating_add_signed(*more));
    Some(per_gpu.saturating_mul(request.gpus))
}

fn category(request: &Request) -> Option<String> {
    let name = request.attributes.get("category")?;
    Some(name.chars().take(CATEGORY_CHARS).map(|letter| letter.to_ascii_lowercase()).collect())
}

fn push_within<T>(list: &mut Vec<T>, item: T, most: usize) {
    list.push(item);
    list.drain(..list.len().saturating_sub(most));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(gpus: u32, attributes: &[(&str, &str)]) -> Request {
        Request { gpus, attributes: attributes.iter().copied().collect(), ..Request::default() }
    }

    #[test]
    fn a_job_starts_from_the_largest_recent_count_of_its_kind() {
        let (vision, speech) = (&[("category", "cv")], &[("category", "speech")]);
        let mut history = History::default();
        [9, 2, 4, 3].into_iter().for_each(|cores| history.record(&request(1, vision), cores));
        history.record(&request(4, vision), 6);
        assert_eq!(
            [1, 2, 4].map(|gpus| history.recall(&request(gpus, vision))),
            [4, 8, 6].map(Some)
        );
        assert_eq!(history.recall(&request(1, speech)), None);
        assert_eq!(history.recall(&request(1, &[])), Some(4));
        assert_eq!(history.recall(&Request { user: "other".into(), ..request(1, vision) }), None);
    }

    #[test]
    fn without_history_the_category_and_the_hints_decide() {
        assert_eq!(typical(&request(2, &[("category", "Vision")])), Some(6));
        assert_eq!(typical(&request(1, &[("category", "nlp"), ("pipelined", "true")])), Some(4));
        assert_eq!(typical(&request(1, &[("pipelined", "true")])), None);
    }
}
