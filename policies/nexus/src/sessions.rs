//! What is planned and batched as one: a stream, or streams that share their early layers.

use std::collections::BTreeMap;

use hotberth_sdk::Span;
use hotberth_sdk::serving::{Device, Kind, Latencies, Pool, Step, Stream, StreamId};

#[derive(Clone)]
pub struct Session {
    /// Never empty. Several are of one group.
    pub streams: Vec<StreamId>,
    /// The time for a request to wait and to run.
    pub budget: Span,
    /// The budgets of the stages that follow, which must be left before the deadline.
    pub reserve: Span,
}

/// As in the paper, streams are pooled only if they have the same time to spend.
pub fn gather(pool: &Pool, budgets: &BTreeMap<StreamId, Span>, pools: bool) -> Vec<Session> {
    let mut sessions: Vec<Session> = Vec::new();
    for stream in pool.streams() {
        let (budget, reserve) = (budgets[&stream.id], reserve(pool, budgets, stream.id));
        let may_join = |session: &&mut Session| {
            (session.budget, session.reserve) == (budget, reserve) && session.admits(pool, stream)
        };
        match sessions.iter_mut().filter(|_| pools && stream.group.is_some()).find(may_join) {
            Some(session) => session.streams.push(stream.id),
            None => sessions.push(Session { streams: vec![stream.id], budget, reserve }),
        }
    }
    sessions
}

fn reserve(pool: &Pool, budgets: &BTreeMap<StreamId, Span>, stage: StreamId) -> Span {
    let chain = |child: &Stream| Span(budgets[&child.id].0 + reserve(pool, budgets, child.id).0);
    pool.children(stage).map(chain).max().unwrap_or_default()
}

impl Session {
    /// Pooling must not cost any of them a device that it could use alone.
    fn admits(&self, pool: &Pool, newcomer: &Stream) -> bool {
        self.members(pool).next().is_some_and(|first| first.group == newcomer.group) && {
            let (ours, theirs) = (self.devices(pool), pool.devices_for(newcomer));
            let together = || self.streams.iter().copied().chain([newcomer.id]);
            ours.iter().map(|device| device.id).eq(theirs.iter().map(|device| device.id))
                && ours.iter().all(|device| pool.fit_together(together(), device))
        }
    }

    pub fn members<'a>(&self, pool: &'a Pool) -> impl Iterator<Item = &'a Stream> + Clone {
        self.streams.iter().filter_map(|&id| pool.stream(id))
    }

    /// Where it may be planned, the easiest to get first.
    pub fn devices<'a>(&self, pool: &'a Pool) -> Vec<&'a Device> {
        self.members(pool).next().map(|first| pool.devices_for(first)).unwrap_or_default()
    }

    pub fn demand(&self, pool: &Pool) -> f64 {
        self.members(pool).map(Stream::demand).sum()
    }

    /// For planning: what a batch takes when its rows are divided as the rates are.
    pub fn typical_table(&self, pool: &Pool, kind: Kind) -> Option<Latencies> {
        let total = self.demand(pool);
        self.table(pool, kind, |rows| {
            let times = self.members(pool).map(|stream| {
                let part = stream.demand() / total;
                let chance = 1.0 - (1.0 - part).powi(rows.try_into().ok()?);
                let own_rows = ((f64::from(rows) * part).ceil() as u32).min(rows);
                Some((chance * stream.profiles.on(kind)?.of(own_rows)?.0 as f64) as u64)
            });
            times.sum()
        })
    }

    /// For meeting deadlines: no batch takes longer, however its rows are divided.
    pub fn worst_table(&self, pool: &Pool, kind: Kind) -> Option<Latencies> {
        self.table(pool, kind, |rows| {
            let times = self.members(pool).map(|it| Some(it.profiles.on(kind)?.of(rows)?.0));
            let mut times = times.collect::<Option<Vec<_>>>()?;
            times.sort_unstable();
            Some(times.iter().rev().take(rows as usize).sum())
        })
    }

    /// `suffixes` gives the microseconds that a pooled batch spends after the shared layers.
    fn table(
        &self,
        pool: &Pool,
        kind: Kind,
        suffixes: impl Fn(u32) -> Option<u64>,
    ) -> Option<Latencies> {
        let first = self.members(pool).next()?;
        let alone = pool.table(first, kind)?;
        if self.streams.len() == 1 {
            return Some(alone);
        }
        let prefix = pool.group_of(first)?.profiles.on(kind)?;
        Latencies::new(alone.steps().iter().filter_map(|&Step { rows, .. }| {
            Some(Step { rows, latency: Span(prefix.of(rows)?.0.saturating_add(suffixes(rows)?)) })
        }))
    }
}
