//! The policies on offer: the bundled ones, and the files of the policy directory.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};

use super::state_dir::StateDir;
use super::store::Appointment;
use crate::api::Available;
use crate::engine::{Fault, Identity, Instance, Policy};
use crate::paths::check_trusted;
use crate::sandbox::{BUNDLED, Component, Sandbox, Setting, Source, content_hash};

/// A configured policy, with what it takes to load it again.
pub struct Loaded {
    policy: Arc<dyn Policy>,
    /// None for a bundled one.
    pub path: Option<PathBuf>,
    pub settings: Vec<Setting>,
}

impl Policy for Loaded {
    fn identity(&self) -> &Arc<Identity> {
        self.policy.identity()
    }

    fn instantiate(&self) -> Result<Box<dyn Instance>, Fault> {
        self.policy.instantiate()
    }
}

/// Every method may read files and compile, so none is for the scheduling thread.
pub struct Library {
    sandbox: Sandbox,
    state: Arc<StateDir>,
    directory: Option<PathBuf>,
    /// The last that was compiled from each file or bundled name.
    compiled: Mutex<BTreeMap<PathBuf, Component>>,
}

impl Library {
    pub fn new(sandbox: Sandbox, state: Arc<StateDir>, directory: Option<&Path>) -> Result<Self> {
        let directory = directory.map(|path| {
            check_trusted(path)?;
            ensure!(path.is_dir(), "{} is not a directory", path.display());
            Ok(fs::canonicalize(path)?)
        });
        let directory = directory.transpose().context("cannot use the policy directory")?;
        Ok(Self { sandbox, state, directory, compiled: Mutex::default() })
    }

    pub fn directory(&self) -> Option<&Path> {
        self.directory.as_deref()
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let entries = self.directory.iter().flat_map(fs::read_dir).flatten().flatten();
        let is_policy = |name: &str| name.ends_with(".wasm") && !name.starts_with('.');
        let mut files: Vec<_> = entries
            .filter(|entry| entry.file_name().to_str().is_some_and(is_policy))
            .map(|entry| entry.path())
            .collect();
        files.sort();
        files
    }

    /// A file keeps its own name although it may be a link, since a link can be pointed elsewhere.
    fn find(&self, policy: &str) -> Result<Source> {
        let source = Source::find(policy, &self.files())?;
        let Source::File(path) = &source else { return Ok(source) };
        let path = std::path::absolute(path)?;
        let real = path
            .parent()
            .zip(path.file_name())
            .and_then(|(parent, name)| Some(fs::canonicalize(parent).ok()?.join(name)));
        Ok(Source::File(real.unwrap_or(path)))
    }

    pub fn load_named(&self, policy: &str, settings: Vec<Setting>) -> Result<Arc<Loaded>> {
        let loaded = self.find(policy).and_then(|source| self.load(&source, settings));
        loaded.with_context(|| format!("cannot use policy `{policy}`"))
    }

    /// Also keeps the component in the state directory, for the next start.
    pub fn load(&self, source: &Source, settings: Vec<Setting>) -> Result<Arc<Loaded>> {
        let component = self.compile(source)?;
        let policy = component.configure(&settings)?;
        self.state
            .keep_component(&component.hash, &component.bytes)
            .context("cannot keep it in the state directory")?;
        let path = if let Source::File(path) = source { Some(path.clone()) } else { None };
        Ok(Arc::new(Loaded { policy, path, settings }))
    }

    /// From the state directory, whatever has become of its file.
    pub fn reload(&self, appointment: &Appointment) -> Result<Arc<Loaded>> {
        let bytes = Source::File(self.state.component(&appointment.hash)).read()?;
        ensure!(
            content_hash(&bytes) == appointment.hash,
            "its copy in the state directory is damaged"
        );
        let policy = self.sandbox.compile(bytes)?.configure(&appointment.settings)?;
        Ok(Arc::new(Loaded {
            policy,
            path: appointment.path.clone(),
            settings: appointment.settings.clone(),
        }))
    }

    pub fn list(&self, active: &str) -> Vec<Available> {
        let bundled = BUNDLED.iter().map(|&(name, bytes)| {
            (name.to_owned(), "bundled".to_owned(), Source::Bundled(name, bytes))
        });
        let files = self.files().into_iter().map(|path| {
            let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            let shown = path.display().to_string();
            let is_shadowed = BUNDLED.iter().any(|&(name, _)| name == stem);
            (if is_shadowed { shown.clone() } else { stem }, shown, Source::File(path))
        });
        let describe = |(name, shown, source)| {
            let compiled = self.compile(&source);
            let component = compiled.as_ref().ok();
            Available {
                name,
                source: shown,
                hash: component.map(|component| component.hash.clone()),
                active: component.is_some_and(|component| component.hash == active),
                version: component.map(|component| component.description.version.clone()),
                about: component.map(|component| component.description.about.clone()),
                parameters: component
                    .map(|component| component.description.parameters())
                    .unwrap_or_default(),
                error: compiled.as_ref().err().map(|error| format!("{error:#}")),
            }
        };
        bundled.chain(files).map(describe).collect()
    }

    fn compile(&self, source: &Source) -> Result<Component> {
        let bytes = source.read()?;
        let key = match source {
            Source::Bundled(name, _) => Path::new(name),
            Source::File(path) if path.parent() == self.directory() => {
                self.directory.iter().chain([path]).try_for_each(|path| check_trusted(path))?;
                path
            }
            Source::File(_) => return Ok(self.sandbox.compile(bytes)?),
        };
        if let Some(component) =
            self.compiled().get(key).filter(|component| component.bytes == bytes)
        {
            return Ok(component.clone());
        }
        let component = self.sandbox.compile(bytes)?;
        let mut compiled = self.compiled();
        compiled.retain(|key, _| key.is_relative() || key.exists());
        compiled.insert(key.into(), component.clone());
        Ok(component)
    }

    fn compiled(&self) -> MutexGuard<'_, BTreeMap<PathBuf, Component>> {
        self.compiled.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
