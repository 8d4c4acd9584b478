//! Traces: the jobs of a simulation.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::pairs::benchmark_key;
use super::table::{Column, Row, Table};
use crate::model::{DEFAULT_TENANT, Interrupt, Mib, Request, Span, Time};
use crate::text::closest;

const REQUIRED: [&str; 4] = ["job_id", "submit_s", "duration_s", "gpus"];
const OPTIONAL: [&str; 16] = [
    "tenant",
    "user",
    "name",
    "cpus",
    "gpu_memory_mib",
    "gpu_model",
    "urgent",
    "estimate_s",
    "interrupt",
    "category",
    "epoch_s",
    "checkpoint_s",
    "resume_s",
    "gpu_util",
    "best_cpus",
    "time_limit_s",
];
const NOT_MODELLED: [&str; 2] = ["mem_bw_gbs", "bw_slowdown"];
/// Venus's names for our columns. Its others give the duration away, so no policy may see them.
const VENUS: [(&str, &str); 7] = [
    ("submit_time", "submit_s"),
    ("duration", "duration_s"),
    ("gpu_num", "gpus"),
    ("cpu_num", "cpus"),
    ("vc", "tenant"),
    ("jobname", "name"),
    ("amp", "attr.amp"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Columns job_id, submit_s, duration_s and gpus
    Hotberth,
    /// The Helios Venus log, as Lucid's simulator writes it
    Venus,
}

/// What to assume where a trace is silent.
#[derive(Clone, Copy, Debug)]
pub struct Assumptions {
    /// Whether each job declares its true duration.
    pub oracle: bool,
    pub interrupt: Interrupt,
}

#[derive(Clone, Debug)]
pub struct TraceJob {
    /// As the trace spells it.
    pub id: String,
    pub submit: Time,
    /// All that a policy gets to see.
    pub request: Arc<Request>,
    pub truth: Truth,
}

/// The simulator's secrets.
#[derive(Clone, Debug, Default)]
pub struct Truth {
    /// At full speed.
    pub duration: Span,
    pub epoch: Option<Span>,
    pub checkpoint: Option<Span>,
    pub resume: Option<Span>,
    pub gpu_percent: Option<f64>,
    pub memory_percent: Option<f64>,
    /// What it really uses on each GPU.
    pub gpu_memory: Option<Mib>,
    /// The benchmark that it runs, as [`benchmark_key`](super::pairs::benchmark_key) spells it.
    pub benchmark: Option<String>,
    pub best_cpus: Option<f64>,
}

#[derive(Debug, Default)]
pub struct Trace {
    /// In order of submission, ties in row order.
    pub jobs: Vec<TraceJob>,
    /// How many jobs of the file are left out, for each reason.
    pub skipped: BTreeMap<String, usize>,
    pub warnings: Vec<String>,
}

impl Trace {
    pub fn read(path: &Path, format: Option<Format>, assume: Assumptions) -> Result<Self> {
        Self::parse(&crate::files::read_text(path)?, format, assume)
            .with_context(|| path.display().to_string())
    }

    pub fn parse(text: &str, format: Option<Format>, assume: Assumptions) -> Result<Self> {
        let known: Vec<&str> =
            REQUIRED.into_iter().chain(VENUS.map(|(theirs, _)| theirs)).collect();
        let Some(mut table) = Table::new(text, &known) else {
            bail!(
                "found no header; a trace is CSV with at least the columns {}",
                REQUIRED.join(", ")
            );
        };
        table.check_header()?;
        let format = format.unwrap_or(if table.column("gpu_num").is_some() {
            Format::Venus
        } else {
            Format::Hotberth
        });
        let layout = Layout::new(&table, format)?;
        let mut trace = Self { warnings: warnings(&table, format), ..Self::default() };
        let mut lines = HashMap::new();
        while let Some(row) = table.next_row()? {
            let job = layout.job(&row, assume)?;
            if let Some(first) = lines.insert(job.id.clone(), row.line) {
                bail!(
                    "line {}: job `{}` is already on line {first}; give each job its own id",
                    row.line,
                    job.id
                );
            }
            trace.jobs.push(job);
        }
        ensure!(!trace.jobs.is_empty(), "there is a header but no job");
        trace.jobs.sort_by_key(|job| job.submit);
        Ok(trace)
    }
}

fn warnings(table: &Table, format: Format) -> Vec<String> {
    let unread = table.columns.iter().map(String::as_str).filter(|name| {
        format == Format::Hotberth
            && !name.is_empty()
            && !name.starts_with("attr.")
            && !REQUIRED.contains(name)
            && !OPTIONAL.contains(name)
    });
    let warn = |name| match closest(name, OPTIONAL) {
        _ if NOT_MODELLED.contains(&name) => {
            format!("column `{name}` is ignored: memory bandwidth is not simulated")
        }
        Some(meant) => format!("column `{name}` is ignored; did you mean `{meant}`?"),
        None => format!("column `{name}` is ignored; name it `attr.{name}` to show it to policies"),
    };
    unread.map(warn).collect()
}

/// Where each of our columns is in one file.
struct Layout {
    required: Vec<Column>,
    optional: [Option<Column>; OPTIONAL.len()],
    attributes: Vec<(String, Column)>,
    secrets: [Option<Column>; 2],
    benchmark: [Option<Column>; 4],
}

impl Layout {
    fn new(table: &Table, format: Format) -> Result<Self> {
        let renamed: &[(&str, &str)] = if format == Format::Venus { &VENUS } else { &[] };
        let theirs = |ours| {
            renamed.iter().find(|&&(_, name)| name == ours).map_or(ours, |&(theirs, _)| theirs)
        };
        let required = REQUIRED.map(theirs).map(|name| {
            table.column(name).with_context(|| {
                let (needed, found) = (REQUIRED.map(theirs).join(", "), table.columns.join(", "));
                format!(
                    "there is no column `{name}`: a trace needs {needed}, and the header has {}",
                    crate::text::one_line(&found, 300)
                )
            })
        });
        let attributes = table.columns.iter().enumerate().filter_map(|(position, name)| {
            let name = renamed
                .iter()
                .find(|&&(theirs, _)| theirs == name)
                .map_or(name.as_str(), |&(_, ours)| ours);
            let key = name.strip_prefix("attr.").or((name == "category").then_some(name))?;
            Some((key.to_owned(), Column(position)))
        });
        Ok(Self {
            required: required.into_iter().collect::<Result<_>>()?,
            optional: OPTIONAL.map(|name| table.column(theirs(name))),
            attributes: attributes.collect(),
            secrets: ["gmem_util", "gmem"].map(|name| table.column(name)),
            benchmark: ["model", "dataset", "batchsize", "amp"].map(|name| table.column(name)),
        })
    }

    fn job(&self, row: &Row, assume: Assumptions) -> Result<TraceJob> {
        let [id, submit, duration, gpus] = [0, 1, 2, 3].map(|position| self.required[position]);
        let [
            tenant,
            user,
            name,
            cpus,
            memory,
            model,
            urgent,
            estimate,
            interrupt,
            _category,
            epoch,
            checkpoint,
            resume,
            util,
            best_cpus,
            limit,
        ] = self.optional;
        let truth = Truth {
            duration: row.required(duration, row.seconds(Some(duration))?)?,
            epoch: row.seconds(epoch)?.filter(|&epoch| epoch > Span::ZERO),
            checkpoint: row.seconds(checkpoint)?,
            resume: row.seconds(resume)?,
            gpu_percent: row.percent(util)?,
            memory_percent: row.percent(self.secrets[0])?,
            gpu_memory: row.amount(self.secrets[1])?.map(|mib| Mib(mib.ceil() as u64)),
            benchmark: benchmark_key(self.benchmark.map(|column| row.text(column))),
            best_cpus: row.amount(best_cpus)?,
        };
        let gpus = row.required(gpus, row.whole(Some(gpus))?)?;
        let declared =
            row.parse(interrupt, "never, restart, checkpoint or freeze", |cell| cell.parse().ok())?;
        let assumed = Some(assume.interrupt).filter(|&mode| mode != Interrupt::Freeze || gpus == 1);
        let mut attributes = BTreeMap::new();
        attributes.extend(
            self.attributes
                .iter()
                .filter_map(|(key, column)| Some((key.clone(), row.text(Some(*column))?.into()))),
        );
        let request = Request {
            name: row.text(name).unwrap_or_default().into(),
            user: row.text(user).unwrap_or_default().into(),
            tenant: row.text(tenant).unwrap_or(DEFAULT_TENANT).into(),
            gpus,
            cpus: row.whole(cpus)?.unwrap_or(0),
            gpu_memory: row
                .amount(memory)?
                .filter(|&mib| mib > 0.0)
                .map(|mib| Mib(mib.ceil() as u64)),
            gpu_model: row.text(model).map(Into::into),
            estimate: assume.oracle.then_some(truth.duration).or(row.seconds(estimate)?),
            time_limit: row.seconds(limit)?,
            urgent: row.flag(urgent)?.unwrap_or(false),
            share: truth.gpu_percent.is_some(),
            interrupt: declared.or(assumed).unwrap_or_default(),
            attributes,
            ..Request::default()
        };
        Ok(TraceJob {
            id: row.required(id, row.text(Some(id)))?.into(),
            submit: Time(0) + row.required(submit, row.seconds(Some(submit))?)?,
            request: Arc::new(request),
            truth,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ASSUME: Assumptions = Assumptions { oracle: false, interrupt: Interrupt::Checkpoint };

    fn summary(text: &str) -> Vec<(String, f64, f64, u32)> {
        let jobs = Trace::parse(text, None, ASSUME).unwrap().jobs.into_iter();
        jobs.map(|job| {
            (job.id, job.submit.as_secs_f64(), job.truth.duration.as_secs_f64(), job.request.gpus)
        })
        .collect()
    }

    fn error(text: &str) -> String {
        format!("{:#}", Trace::parse(text, None, ASSUME).unwrap_err())
    }

    #[test]
    fn untidy_files_read_like_the_clean_one() {
        let clean = summary("job_id,submit_s,duration_s,gpus\na,0,1.5,2\nb,3,10,0\n");
        assert_eq!(clean, [("a".into(), 0.0, 1.5, 2), ("b".into(), 3.0, 10.0, 0)]);
        for untidy in [
            "My cluster, September\n\nJob ID;Submit-S;DURATION_S;gpus;\na;0;1,5;2;\n;;;;\nb;3;10;0",
            "# exported\ngpus\tjob_id\tsubmit_s\tduration_s\n0\tb\t3\t1e1\n# and\n2.0\t a \t0\t1.5\n",
            "job_id, submit_s, duration_s, gpus, cpus\n\"a\",0,1.5,2,N/A\njob_id, submit_s, duration_s, gpus, cpus\nb,3,10,0\n",
            "job_id,gpu_num,submit_time,duration,gmem\na,2,0,1.5,9\nb,0,3,10,9\n",
        ] {
            assert_eq!(summary(untidy), clean, "{untidy}");
        }
    }

    #[test]
    fn errors_name_the_line_the_column_and_the_fix() {
        let header = "job_id,submit_s,duration_s,gpus\n";
        let cases = [
            (
                "a,0,1,1\nb,0,-5,1",
                "line 3: `duration_s` must be a number of seconds from 0 to 8e9, not `-5`",
            ),
            ("a,0,1,0.5", "line 2: `gpus` must be a whole number that is not negative, not `0.5`"),
            ("a,0,\"1,200\",1", "write it with a decimal point and no thousands separator"),
            ("a,0,inf,1", "not `inf`"),
            ("a,,1,1", "line 2: `submit_s` has no value"),
            ("a,0,1", "line 2: `gpus` has no value"),
            ("a,0,1,1,9", "line 2 has 5 cells and the header has 4"),
            ("a,0,1,1\na,0,1,1", "line 3: job `a` is already on line 2"),
            ("", "a header but no job"),
        ];
        for (rows, expected) in cases {
            let error = error(&format!("{header}{rows}"));
            assert!(error.contains(expected), "{error}");
        }
        assert!(error("job_id,submit_s,gpus\na,0,1").contains("no column `duration_s`"));
        assert!(error("job_id,gpus,gpus\n").contains("two columns named `gpus`"));
        assert!(error("").contains("found no header"));
    }

    #[test]
    fn a_policy_sees_the_duration_only_with_an_oracle() {
        let text = "job_id,gpu_num,submit_time,duration,model,amp,gpu_util\na,1,0,77,BERT,1,50\n";
        let request = |oracle| {
            Trace::parse(text, None, Assumptions { oracle, ..ASSUME }).unwrap().jobs[0]
                .request
                .clone()
        };
        assert_eq!(request(false).estimate, None);
        assert_eq!(request(false).attributes, BTreeMap::from([("amp".into(), "1".into())]));
        assert_eq!(request(true).estimate, Some(Span::from_secs(77)));
    }

    #[test]
    fn a_misspelt_column_is_not_ignored_silently() {
        let trace = Trace::parse(
            "job_id,submit_s,duration_s,gpus,tennant,attr.Model\na,0,1,1,x,y",
            None,
            ASSUME,
        )
        .unwrap();
        assert_eq!(trace.warnings, ["column `tennant` is ignored; did you mean `tenant`?"]);
        assert_eq!(trace.jobs[0].request.attributes["Model"], "y");
    }
}
