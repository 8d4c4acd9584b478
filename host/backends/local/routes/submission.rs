//! Checks a submission, and fills in what it leaves out.

use anyhow::Context;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use itertools::Itertools;
use nix::sys::signal::Signal;

use super::submitter::Submitter;
use super::{LocalServices, Shared, reruns};
use crate::api::{MAX_ARRAY, Receipt, Submission};
use crate::backends::local::admission::{Batch, SubmitError};
use crate::backends::local::config::LocalConfig;
use crate::backends::local::slurm_variables;
use crate::control::config::Config;
use crate::control::failure::{Failure, parse};
use crate::control::mailbox::ShuttingDown;
use crate::control::record::{ArrayPlace, Numbering, Record};
use crate::control::routes::{Answer, Caller};
use crate::model::text::{one_line, suggest};
use crate::model::{
    DEFAULT_GRACE, Interrupt, Mib, OsText, PriorityClass, Program, Request, Span, attributes,
};

const NAME_CHARS: usize = Request::TEXT_CHARS;
const ATTRIBUTES: usize = Request::ATTRIBUTES;
const MAX_RETRIES: u32 = 100;
const MAX_AFTER: usize = 10_000;
/// Each job of an array has a record of its own, and scheduling waits while they are written.
const ARRAY_BYTES: usize = 256 << 20;
/// A job keeps its GPUs for this long after it is cancelled or out of time, whoever objects.
const MAX_GRACE: Span = Span::HOUR;

pub async fn submit(
    State(services): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Answer<Receipt> {
    let (batch, earlier) = prepare(&services, caller, body).await?;
    let submitted = services.plane.call(|it| it.backend.submit(&mut it.control, batch)).await?;
    let (ids, stored) = submitted?;
    stored.await.context(ShuttingDown)?.map_err(SubmitError::NotStored)?;
    let has_checkpoint = match &earlier {
        Some(earlier) => Some(reruns::hand_over_checkpoint(&services, earlier, ids[0]).await),
        None => None,
    };
    Ok(Json(Receipt { id: ids[0], ids, has_checkpoint }))
}

/// Returns the jobs to queue, and the job that they run again, if any.
pub(super) async fn prepare(
    services: &LocalServices,
    caller: Caller,
    body: Bytes,
) -> Result<(Batch, Option<Record>), Failure> {
    let submission: Submission = parse(&body)?;
    let config = services.common.config.get();
    if submission.urgent && !caller.is_among(&services.common, &config.urgent_users).await {
        return Err(Failure::forbidden(
            "you may not submit urgent jobs; `urgent_users` in the daemon's configuration says who may",
        ));
    }
    let Submitter { account, groups, tenant } =
        services.last_submitter.look_up(caller, submission.tenant.clone(), config.clone()).await?;
    let request = request(&submission, &account.name, &tenant, (&config, &services.config.get()))
        .map_err(Failure::invalid)?;
    let priority_class = match &submission.priority_class {
        Some(name) => Some(priority_class(services, caller, name).await?.into()),
        None => None,
    };
    let request = Request { groups, priority_class, ..request };
    check_size(&submission, body.len()).map_err(Failure::invalid)?;
    let mut array = array(&submission).map_err(Failure::invalid)?;
    let earlier = match submission.rerun_of {
        Some(id) => Some(reruns::earlier_job(services, id, account.uid).await?),
        None => None,
    };
    array.extend(earlier.as_ref().and_then(reruns::place_in_array));
    let batch = Batch {
        account,
        request,
        array,
        after: submission.after.clone(),
        after_any: submission.after_any.clone(),
        hold: submission.hold,
        retries: submission.retries.unwrap_or(0),
        rerun_of: submission.rerun_of,
        program: program(submission).map_err(Failure::invalid)?,
    };
    Ok((batch, earlier))
}

impl From<SubmitError> for Failure {
    fn from(error: SubmitError) -> Self {
        match error {
            SubmitError::TooMany(_) => Self::new(StatusCode::TOO_MANY_REQUESTS, error),
            SubmitError::NotStored(_) => Self::new(StatusCode::INSUFFICIENT_STORAGE, error),
            _ => Self::invalid(error),
        }
    }
}

async fn priority_class(
    services: &LocalServices,
    caller: Caller,
    name: &str,
) -> Result<PriorityClass, Failure> {
    let classes = &services.config.get().priority_classes;
    let Some(class) = classes.iter().find(|class| class.name == name) else {
        let hint = suggest(name, classes.iter().map(|class| class.name.as_str()));
        return Err(Failure::invalid(format!(
            "there is no priority class `{}`; {hint}",
            one_line(name, NAME_CHARS)
        )));
    };
    if !caller.is_among(&services.common, &class.users).await {
        return Err(Failure::forbidden(format!(
            "you may not use priority class `{name}`; its `users` in the daemon's configuration says who may"
        )));
    }
    let highest = classes.iter().fold(class.priority, |highest, it| highest.max(it.priority));
    Ok(PriorityClass { name: name.into(), priority: class.priority, highest })
}

fn check_size(submission: &Submission, bytes: usize) -> Result<(), String> {
    let size = submission.array.unwrap_or(1);
    let after = submission.after.len() + submission.after_any.len();
    if !(1..=MAX_ARRAY).contains(&size) {
        return Err(format!("an array has from 1 to {MAX_ARRAY} jobs, not {size}"));
    }
    if after > MAX_AFTER || after * size as usize > 100 * MAX_AFTER {
        return Err(format!(
            "a job may follow {MAX_AFTER} others at most, and an array {} in all; let one job follow them, and the rest follow that",
            100 * MAX_AFTER
        ));
    }
    if bytes * size as usize > ARRAY_BYTES {
        return Err(format!(
            "with this command and environment, an array may have {} jobs at most",
            ARRAY_BYTES / bytes
        ));
    }
    Ok(())
}

/// Returns the place of each job in the array, whose size must have been checked.
fn array(submission: &Submission) -> Result<Vec<ArrayPlace>, String> {
    let (size, max_running) = (submission.array.unwrap_or(0), submission.array_max_running);
    let indices = Vec::from_iter(submission.array_indices.iter().copied());
    if !indices.is_empty() && indices.len() != size as usize {
        return Err(
            "`array_indices` must have as many different indices as `array` has jobs".into()
        );
    }
    if max_running.is_some_and(|most| most == 0 || size == 0) {
        return Err("`array_max_running` must be at least 1, and needs `array`".into());
    }
    if size > 0 && submission.rerun_of.is_some() {
        return Err("`rerun_of` makes one job, and cannot go with `array`".into());
    }
    let mut gaps = indices.iter().tuple_windows().map(|(lower, higher)| higher - lower);
    let step = gaps.all_equal_value().unwrap_or(1);
    let place = |index: u32| {
        let numbering = indices.get(index as usize).map(|&own| Numbering {
            own,
            lowest: indices[0],
            highest: indices[indices.len() - 1],
            step,
        });
        ArrayPlace { index, size, numbering, max_running }
    };
    Ok((0..size).map(place).collect())
}

pub fn check_text(field: &str, text: &str) -> Result<(), String> {
    match (1..=NAME_CHARS).contains(&text.chars().count()) {
        true => Ok(()),
        false => Err(format!("`{field}`: each text must have from 1 to {NAME_CHARS} characters")),
    }
}

pub fn check_amounts(time: Option<Span>, memory: Option<Mib>, retries: u32) -> Result<(), String> {
    if time == Some(Span::ZERO) {
        return Err("the time limit must be above 0; leave it out for none".into());
    }
    if memory == Some(Mib(0)) {
        return Err("`memory_mib` must be above 0; leave it out for no limit".into());
    }
    if retries > MAX_RETRIES {
        return Err(format!("a job may have {MAX_RETRIES} retries at most"));
    }
    Ok(())
}

fn request(
    submission: &Submission,
    user: &str,
    tenant: &str,
    (config, local): (&Config, &LocalConfig),
) -> Result<Request, String> {
    let named = [
        ("name", &submission.name),
        ("tenant", &submission.tenant),
        ("gpu_model", &submission.gpu_model),
    ];
    let named = named.into_iter().filter_map(|(field, text)| Some((field, text.as_ref()?)));
    let attributes = submission
        .attributes
        .iter()
        .flat_map(|(key, value)| [("attributes", key), ("attributes", value)]);
    named.chain(attributes).try_for_each(|(field, text)| check_text(field, text))?;
    submission.attributes.keys().try_for_each(|key| attributes::check_key(key))?;
    if submission.attributes.len() > ATTRIBUTES {
        return Err(format!("`attributes`: a job may have {ATTRIBUTES} at most"));
    }
    check_amounts(submission.time_limit_s, submission.memory_mib, submission.retries.unwrap_or(0))?;
    if submission.grace_s > Some(MAX_GRACE) {
        return Err(format!(
            "the grace period may be {MAX_GRACE} at most; a bare number on the command line is minutes"
        ));
    }

    let gpus = submission.gpus.unwrap_or(1);
    let usual = config.tenant(tenant).map(|listed| listed.interrupt);
    Ok(Request {
        name: submission.name.clone().unwrap_or_else(|| program_name(&submission.command)),
        user: user.into(),
        tenant: tenant.into(),
        gpus,
        min_gpus: submission.max_gpus.map(|_| gpus),
        max_gpus: submission.max_gpus,
        cpus: submission.cpus,
        memory: submission.memory_mib,
        gpu_memory: submission.gpu_memory_mib,
        gpu_model: submission.gpu_model.clone(),
        estimate: submission.estimate_s,
        time_limit: local.time_limit(config, tenant, submission.time_limit_s)?,
        urgent: submission.urgent,
        share: submission.share,
        interrupt: submission
            .interrupt
            .or(usual.filter(|&mode| {
                mode != Interrupt::Freeze || (gpus, submission.max_gpus) == (1, None)
            }))
            .unwrap_or_default(),
        grace: submission.grace_s.unwrap_or(DEFAULT_GRACE),
        attributes: submission.attributes.clone(),
        ..Request::default()
    })
}

/// Anyone may see a job's name. So this is no more than a program's, even if a whole command line
/// or a variable's assignment was given in its place.
fn program_name(command: &[OsText]) -> String {
    let program = command.first().map(|it| it.as_os_str().to_string_lossy()).unwrap_or_default();
    let word = program.split(|c: char| c.is_whitespace() || c == '=').next().unwrap_or_default();
    one_line(word.rsplit('/').next().unwrap_or_default(), NAME_CHARS)
}

fn program(submission: Submission) -> Result<Program, String> {
    let Submission { command, directory, mut environment, log, script, notify, .. } = submission;
    let error_log = script.as_ref().and_then(|script| script.error_log.as_ref());
    let bytes = |text: &OsText| text.as_os_str().as_encoded_bytes().to_vec();
    if command.first().is_none_or(|program| program.as_os_str().is_empty()) {
        return Err("`command` must name a program, such as [\"python\", \"train.py\"]".into());
    }
    if command
        .iter()
        .chain(&environment)
        .chain([&directory])
        .chain(&log)
        .chain(&notify)
        .chain(error_log)
        .chain(script.iter().flat_map(|it| it.hotberth.iter().chain(&it.submit_directory)))
        .any(|text| bytes(text).contains(&0))
    {
        return Err("a command, path or variable cannot hold a zero byte".into());
    }
    if environment.iter().any(|variable| !bytes(variable).contains(&b'=')) {
        return Err("`environment` must be a list of \"NAME=value\"".into());
    }
    if !directory.as_path().is_absolute() {
        return Err("`directory` must be an absolute path".into());
    }
    if script.as_ref().is_some_and(|script| script.interpreter().is_none()) {
        return Err("`script.text` must begin with a line such as #!/bin/bash".into());
    }
    let log_pattern = log.clone().filter(|log| script.is_some() || bytes(log).contains(&b'%'));
    let [log, error_log] =
        [log.as_ref(), error_log].map(|log| Some(directory.as_path().join(log?.as_path())));
    if log.iter().chain(&error_log).any(|log| {
        ["/proc", "/dev/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr"]
            .iter()
            .any(|own| log.starts_with(own))
    }) {
        return Err("`log` must be a file: a job does not share your streams. Follow it with `hotberth logs -f`".into());
    }
    // A job that submits another is not to pass its place in an array on.
    environment.retain(|variable| !bytes(variable).starts_with(b"HOTBERTH_ARRAY_"));
    slurm_variables::remove_inherited(&mut environment, script.is_some());
    Ok(Program {
        log_pattern,
        script,
        notify,
        log: log.map(Into::into),
        command,
        directory,
        environment,
        umask: submission.umask.unwrap_or(0o022),
        signal: signal(submission.signal.as_deref().unwrap_or("TERM"))?.to_string(),
        gpu_indices: submission.gpu_indices,
        input: submission.input,
    })
}

fn signal(name: &str) -> Result<Signal, String> {
    let by_name =
        format!("SIG{}", name.to_ascii_uppercase().trim_start_matches("SIG")).parse().ok();
    let signal = by_name.or_else(|| Signal::try_from(name.parse::<i32>().ok()?).ok());
    signal.filter(|signal| !matches!(signal, Signal::SIGKILL | Signal::SIGSTOP)).ok_or_else(|| {
        format!(
            "`signal` must be one that a job can catch, such as TERM or USR1, not `{}`",
            one_line(name, 40)
        )
    })
}
