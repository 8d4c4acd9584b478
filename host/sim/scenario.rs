//! Scenario files: a small cluster and timed events, played through the real sandbox.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::layout::NodeGroup;
use super::story::Story;
use super::world::World;
use super::{Layout, Options, TraceJob, Truth};
use crate::engine::Policy;
use crate::model::{
    DEFAULT_TENANT, Gpu, GpuId, Interrupt, JobId, Mib, Phase, Request, Rules, Span, Tenant, Time,
};
use crate::sandbox::{Sandbox, Setting, Source};
use crate::text::suggest;

const MAX_INSTANTS: usize = 100_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    about: String,
    policy: String,
    #[serde(default)]
    parameters: toml::Table,
    min_run: Option<Span>,
    max_gpus_per_user: Option<u32>,
    nodes: Vec<NodeGroup>,
    #[serde(default)]
    tenants: Vec<Tenant>,
    events: Vec<Timed>,
    /// Paths of policies are relative to this.
    #[serde(skip)]
    directory: PathBuf,
}

#[derive(Deserialize)]
struct Timed {
    at: Span,
    #[serde(flatten)]
    event: Event,
}

#[derive(Deserialize)]
#[serde(tag = "do", rename_all = "kebab-case", deny_unknown_fields)]
enum Event {
    Submit(Box<Submission>),
    Cancel {
        job: String,
    },
    /// The job fails, as it would if its launch failed on one of its nodes.
    Crash {
        job: String,
    },
    Swap {
        policy: String,
        #[serde(default)]
        parameters: toml::Table,
    },
    /// The active policy loses its instance, and must learn the present again.
    RestartPolicy {},
    LoseGpu {
        gpu: String,
    },
    RegainGpu {
        gpu: String,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Submission {
    job: String,
    duration: Span,
    gpus: Option<u32>,
    #[serde(default)]
    cpus: u32,
    gpu_memory_mib: Option<Mib>,
    gpu_model: Option<String>,
    #[serde(default)]
    user: String,
    tenant: Option<String>,
    estimate: Option<Span>,
    time_limit: Option<Span>,
    epoch: Option<Span>,
    checkpoint: Option<Span>,
    resume: Option<Span>,
    #[serde(default)]
    attributes: toml::Table,
    /// Giving this is consent to sharing.
    gpu_util: Option<u8>,
    best_cpus: Option<u32>,
    mem_bw_gbs: Option<f64>,
    bw_slowdown: Option<f64>,
    #[serde(default)]
    urgent: bool,
    #[serde(default)]
    interrupt: Interrupt,
}

impl Submission {
    fn job(&self, submit: Time) -> TraceJob {
        let request = Request {
            name: self.job.clone(),
            user: self.user.clone(),
            tenant: self.tenant.as_deref().unwrap_or(DEFAULT_TENANT).into(),
            gpus: self.gpus.unwrap_or(1),
            cpus: self.cpus,
            gpu_memory: self.gpu_memory_mib,
            gpu_model: self.gpu_model.clone(),
            estimate: self.estimate,
            time_limit: self.time_limit,
            urgent: self.urgent,
            share: self.gpu_util.is_some(),
            interrupt: self.interrupt,
            attributes: Setting::from_table(&self.attributes)
                .into_iter()
                .map(|Setting { name, value }| (name, value))
                .collect(),
            ..Request::default()
        };
        let truth = Truth {
            duration: self.duration,
            epoch: self.epoch.filter(|&epoch| epoch > Span::ZERO),
            checkpoint: self.checkpoint,
            resume: self.resume,
            gpu_percent: self.gpu_util.map(f64::from),
            best_cpus: self.best_cpus.map(f64::from),
            memory_gbs: self.mem_bw_gbs,
            slowdown: self.bw_slowdown,
            ..Truth::default()
        };
        TraceJob { id: self.job.clone(), submit, request: Arc::new(request), truth }
    }
}

impl Scenario {
    pub fn read(path: &Path) -> Result<Self> {
        let mut scenario: Self = crate::files::read_toml(path)?;
        scenario.directory = path.parent().unwrap_or(path).into();
        scenario.events.sort_by_key(|timed| timed.at);
        Ok(scenario)
    }

    /// Returns what happened, as a table of time, event, decision and reason.
    pub fn play(&self, sandbox: &Sandbox) -> Result<String> {
        let layout = Layout::new(&self.nodes, self.tenants.clone())?;
        let defaults = Rules::default();
        let rules = Rules {
            min_run: self.min_run.unwrap_or(defaults.min_run),
            max_gpus_per_user: self.max_gpus_per_user,
            ..defaults
        };
        let job = |timed: &Timed| match &timed.event {
            Event::Submit(submission) => Some(submission.job(Time(0) + timed.at)),
            _ => None,
        };
        let jobs: Vec<_> = self.events.iter().map(job).collect();
        let mut events = self.events.iter().zip(&jobs).peekable();
        let options = Options { rules, ..Options::default() };
        let mut world = World::new(Time(0), &layout, &options);
        let mut story = Story::new(&self.about);
        world.engine.install(self.load(sandbox, &self.policy, &self.parameters)?);

        for _ in 0..MAX_INSTANTS {
            let wake = world.engine.next_wake().filter(|_| !world.engine.cluster().jobs.is_empty());
            let scripted = events.peek().map(|(timed, _)| Time(0) + timed.at);
            let Some(now) = [scripted, world.next_turn(), wake].into_iter().flatten().min() else {
                return Ok(story.finish());
            };
            world.advance(now)?;
            story.follow(&mut world);
            while let Some((timed, job)) = events.next_if(|(timed, _)| Time(0) + timed.at == now) {
                match job {
                    Some(job) => story.submitted(job, world.submit(job).err()),
                    None => story.event(
                        self.enact(sandbox, &mut world, &timed.event)
                            .with_context(|| format!("at {}", timed.at))?,
                    ),
                }
                story.follow(&mut world);
            }
            world.engine.schedule();
            story.follow(&mut world);
            story.close_instant(&world);
        }
        bail!(
            "the scenario has not ended after {MAX_INSTANTS} instants; does the policy wake itself without end?"
        )
    }

    fn load(
        &self,
        sandbox: &Sandbox,
        policy: &str,
        parameters: &toml::Table,
    ) -> Result<Arc<dyn Policy>> {
        let load = || {
            let source = match Source::find(policy, &[])? {
                Source::File(path) => Source::File(self.directory.join(path)),
                bundled @ Source::Bundled(..) => bundled,
            };
            sandbox.compile(source.read()?)?.configure(&Setting::from_table(parameters))
        };
        Ok(load().with_context(|| format!("cannot load policy `{policy}`"))?)
    }

    /// Returns the event in words.
    fn enact(&self, sandbox: &Sandbox, world: &mut World, event: &Event) -> Result<String> {
        Ok(match event {
            Event::Submit(submission) => submission.job.clone(),
            Event::Cancel { job } => {
                world.engine.cancel(find_job(world, job)?);
                format!("cancel {job}")
            }
            Event::Crash { job } => {
                let id = find_job(world, job)?;
                ensure!(
                    world.engine.job(id).is_some_and(|job| job.status.phase == Phase::Running),
                    "`{job}` is not running, so it cannot crash"
                );
                world.crash(id);
                format!("{job} crashes")
            }
            Event::Swap { policy, parameters } => {
                swap(world, self.load(sandbox, policy, parameters)?, "swap to")
            }
            Event::RestartPolicy {} => {
                let policy = world
                    .engine
                    .active_policy()
                    .context("no policy is active, so none can restart")?
                    .clone();
                swap(world, policy, "restart")
            }
            Event::LoseGpu { gpu } => {
                set_ready(world, gpu, false).map(|()| format!("GPU {gpu} is lost"))?
            }
            Event::RegainGpu { gpu } => {
                set_ready(world, gpu, true).map(|()| format!("GPU {gpu} is back"))?
            }
        })
    }
}

fn swap(world: &mut World, policy: Arc<dyn Policy>, verb: &str) -> String {
    let name = policy.identity().name.clone();
    let rehearsal = world.engine.begin_swap().rehearse(policy);
    match world.engine.finish_swap(rehearsal) {
        Ok(()) => format!("{verb} {name}"),
        Err(fault) => format!("{verb} {name} is refused: {fault}"),
    }
}

fn find_job(world: &World, name: &str) -> Result<JobId> {
    let names = || world.lives.iter().map(|life| life.job.id.as_str());
    let position = names().position(|known| known == name);
    position
        .map(|position| JobId(position as u64 + 1))
        .with_context(|| format!("no job `{name}` has been submitted; {}", suggest(name, names())))
}

fn set_ready(world: &mut World, name: &str, ready: bool) -> Result<()> {
    let cluster = world.engine.cluster();
    let mut gpus = cluster.nodes.iter().flat_map(|node| {
        node.gpus.iter().zip(0..).map(|(gpu, index)| (GpuId { node: node.id, index }, gpu))
    });
    let (id, gpu) = gpus
        .find(|&(id, _)| cluster.gpu_name(id) == name)
        .with_context(|| format!("there is no GPU `{name}`; name one like node-0:1"))?;
    let gpu = Gpu { ready, ..gpu.clone() };
    drop(gpus);
    world.engine.set_gpu(id, gpu);
    Ok(())
}
