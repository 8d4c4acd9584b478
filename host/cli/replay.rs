//! `hotberth replay`

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use super::Connection;
use super::output::{Format, date, or_dash, say};
use crate::api::JournalPlace;
use crate::client::Unreachable;
use crate::engine::Consultation;
use crate::journal::{self, Difference, Directory, Replayed};
use crate::model::{Action, Plan};
use crate::sandbox::{self, Sandbox};
use crate::text::{count, one_line, table};

#[derive(Args)]
pub struct Options {
    /// A journal, or the state directory that holds one [default: the daemon's]
    #[arg(value_name = "DIR")]
    directory: Option<PathBuf>,
    /// Only the segment with this number
    #[arg(long, value_name = "N")]
    segment: Option<u64>,
    /// Print each plan as it is repeated
    #[arg(long, conflicts_with = "json")]
    plans: bool,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    format: Format,
}

pub fn run(options: &Options) -> Result<()> {
    let directory = options.find_journal()?;
    let path = directory.0.display();
    let mut numbers = directory.segments().with_context(|| {
        format!("cannot read the journal in {path}, which is for the daemon's user alone")
    })?;
    ensure!(!numbers.is_empty(), "{path} holds no journal; give a daemon's state directory");
    if let Some(wanted) = options.segment {
        ensure!(
            numbers.contains(&wanted),
            "there is no segment {wanted}; `hotberth replay` lists them"
        );
        numbers = vec![wanted];
    }
    let sandbox =
        Sandbox::new(&sandbox::Options { cache_dir: crate::paths::code_cache(), backstop: None })?;
    let mut segments = Vec::new();
    for number in numbers {
        let show = |call: &Consultation| _ = options.plans.then(|| say(&plans(call)));
        let replayed = journal::replay(&sandbox, &directory, number, show);
        // The daemon may have dropped it meanwhile.
        segments.extend(Some(replayed).filter(|_| directory.segment(number).exists()));
    }
    options.format.print(&segments, |segments| listing(segments))?;
    match segments.iter().find_map(|it| Some((it.segment, it.difference.as_ref()?))) {
        None => Ok(()),
        Some((segment, Difference { call: 0, what, .. })) => {
            bail!("segment {segment} cannot be replayed: {what}")
        }
        Some((segment, Difference { call, at_s, what })) => {
            let when = at_s.map(|at| format!(", made at {}", date(at))).unwrap_or_default();
            bail!(
                "the first difference is in segment {segment}, at call {call}{when}: {}",
                one_line(what, 2_000)
            )
        }
    }
}

impl Options {
    fn find_journal(&self) -> Result<Directory> {
        let given = match &self.directory {
            Some(directory) => directory.clone(),
            None => match self.connection.client()?.get::<JournalPlace>("/v1/policy/journal") {
                Ok(place) => place.directory,
                Err(error) if error.is::<Unreachable>() && self.connection.socket.is_none() => {
                    crate::paths::state_dir()?
                }
                Err(error) => {
                    return Err(
                        error.context("cannot ask where the journal is; give the state directory")
                    );
                }
            },
        };
        Ok(Directory(Some(given.join("journal")).filter(|inner| inner.is_dir()).unwrap_or(given)))
    }
}

fn plans(call: &Consultation) -> String {
    let line = |Plan { actions, reason }: &Plan| {
        let actions: Vec<_> = actions.iter().map(Action::to_string).collect();
        one_line(&format!("{}  {}: {reason}", date(call.now), actions.join(", ")), 2_000)
    };
    call.result.iter().flat_map(|decision| &decision.plans).map(line).collect::<Vec<_>>().join("\n")
}

fn listing(segments: &[Replayed]) -> String {
    let rows = segments.iter().map(|it| {
        let outcome = match (&it.difference, &it.ejection) {
            (Some(Difference { call: 0, .. }), _) => "cannot be replayed".into(),
            (Some(Difference { call, .. }), _) => format!("differs at call {call}"),
            (None, Some(reason)) => format!("equal; ends in an ejection: {reason}"),
            (None, None) => "equal".into(),
        };
        [
            it.segment.to_string(),
            or_dash(it.policy.as_ref().map(|policy| &policy.name)),
            or_dash(it.from_s.map(date)),
            or_dash(it.until_s.map(date)),
            it.calls.to_string(),
            it.plans.to_string(),
            outcome,
        ]
    });
    let mut shown =
        table(["SEGMENT", "POLICY", "FROM", "UNTIL", "CALLS", "PLANS", "OUTCOME"], rows);
    if segments.iter().all(|it| it.difference.is_none()) {
        let calls: u64 = segments.iter().map(|it| it.calls).sum();
        shown += &format!("\n\nEvery decision is equal, in {}.", count(calls, "call"));
    }
    for gap in segments.windows(2).filter(|pair| pair[1].segment != pair[0].segment + 1) {
        shown += &format!("\nThere is a gap after segment {}.", gap[0].segment);
    }
    shown
}
