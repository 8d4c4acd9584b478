//! `hotberth policy shadow`

use anyhow::Result;
use clap::Args;

use super::{choose, title};
use crate::api::{Disagreement, Move, PolicyStatus, ShadowReport};
use crate::cli::ClientFlags;
use crate::cli::output::{Fields, date};
use crate::control::clock::wall_clock;
use crate::model::text::{count, one_line, table};
use crate::sandbox::Setting;

const ROUTE: &str = "/v1/policy/shadow";

#[derive(Args)]
pub struct Options {
    /// A policy, named as for `policy use` (admins only) [default: report on the present shadow]
    policy: Option<String>,
    /// A parameter for it
    #[arg(long = "set", value_name = "KEY=VALUE", requires = "policy")]
    settings: Vec<Setting>,
    /// End the shadow, and forget its report (admins only)
    #[arg(long, conflicts_with = "policy")]
    stop: bool,
    /// How many of the latest disagreements to list
    #[arg(long, value_name = "N", default_value_t = 20)]
    last: usize,
    #[command(flatten)]
    flags: ClientFlags,
}

pub fn run(Options { policy, settings, stop, last, flags }: Options) -> Result<()> {
    let client = flags.client()?;
    match policy {
        Some(policy) => flags.print(&choose(&client, ROUTE, policy, settings)?, begun),
        None if stop => flags
            .print(&client.post(&format!("{ROUTE}/stop"), &())?, |_: &PolicyStatus| {
                "There is no shadow now.".into()
            }),
        None => flags.show(ROUTE, |report| describe(report, last)),
    }
}

fn begun(status: &PolicyStatus) -> String {
    let shadow = status.shadow.iter().map(|shadow| one_line(&title(&shadow.policy), 1_000));
    let promotion = match status.active.source.as_str() {
        "external" => "",
        _ => ", and `hotberth policy promote` swaps it in",
    };
    format!(
        "The shadow is now {}.\nIts plans are not applied. `hotberth policy shadow` reports on it{promotion}.",
        shadow.collect::<String>()
    )
}

fn describe(ShadowReport { status, findings }: &ShadowReport, last: usize) -> String {
    let calls = findings.calls.max(1);
    let (agreed, decisions) = (findings.agreed, count(findings.decisions, "decision"));
    let elsewhere = findings.placed_differently;
    let (time, peak_time) = (findings.total_time_s.0 / calls, findings.peak_time_s.0);
    let (fuel, peak_fuel) = (findings.total_fuel / calls, findings.peak_fuel);
    let age = wall_clock() - status.since_s;
    let mut fields = Fields::default();
    fields.add("shadow", format!("{}, for {age}", title(&status.policy)));
    fields.add("ended", status.end_reason.clone());
    fields.add("agreed", format!("in {agreed} of {decisions}; on other GPUs in {elsewhere}"));
    fields.add("invalid plans", findings.invalid_plans.to_string());
    findings.warnings.iter().for_each(|warning| fields.add("warning", warning.message.clone()));
    fields.add("training failed", findings.training_error.clone());
    fields.add("calls", findings.calls.to_string());
    fields.add("time of one", format!("{time} µs on average, {peak_time} µs at most"));
    fields.add("fuel of one", format!("{fuel} on average, {peak_fuel} at most"));
    let all = &findings.disagreements;
    let rows: Vec<_> = all.iter().skip(all.len().saturating_sub(last)).flat_map(rows).collect();
    let header = ["WHEN", "TIMES", "WHO", "ALONE WOULD", "REASON"];
    match rows.is_empty() {
        true => fields.render(),
        false => format!("{}\n\n{}", fields.render(), table(header, rows)),
    }
}

fn rows(disagreement: &Disagreement) -> Vec<[String; 5]> {
    let Disagreement { at_s, times, active, only_active, only_shadow, unlisted, invalid, .. } =
        disagreement;
    let row = |who: &str, what: String, reason: &str| {
        [String::new(), String::new(), who.into(), what, reason.into()]
    };
    let of = |who: &str, own: &Move| row(who, own.text.clone(), &own.reason);
    let mut rows: Vec<_> = only_active.iter().map(|own| of(active, own)).collect();
    rows.extend(only_shadow.iter().map(|own| of("the shadow", own)));
    rows.extend(invalid.iter().map(|detail| row("the shadow", "be rejected".into(), detail)));
    rows.extend((*unlisted > 0).then(|| row("", format!("and {unlisted} more"), "")));
    if let Some([when, how_often, ..]) = rows.first_mut() {
        (*when, *how_often) = (date(*at_s), times.to_string());
    }
    rows
}
