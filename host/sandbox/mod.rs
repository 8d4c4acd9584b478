//! Runs policies as WebAssembly components, within limits. Generated types stop here.

mod bundled;
mod convert;
mod imports;
mod instance;
mod limits;
mod parameters;
mod refusal;
mod source;
mod wasi;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use bundled::{BUNDLED, RUNAWAY};
pub use parameters::{Description, Parameter, Setting};
pub use refusal::LoadError;
use sha2::{Digest, Sha256};
pub use source::Source;
use wasmtime::component::{HasSelf, Linker};

use crate::engine::{Fault, Identity, Instance, Policy};
use imports::Host;
use instance::Guest;

mod bindings {
    wasmtime::component::bindgen!({ path: "wit", world: "job-policy", imports: { default: trappable } });
}
use bindings::hotberth::policy as wit;

const TICK: Duration = Duration::from_millis(250);
const CACHE_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// For compiled code. It is executed unchecked, so no other user may be able to write here.
    pub cache_dir: Option<PathBuf>,
    /// Ends a call that has fuel left but takes this long. It makes results depend on the machine,
    /// so it is only for live use.
    pub backstop: Option<Duration>,
}

/// Compiles components.
#[derive(Clone)]
pub struct Sandbox {
    engine: wasmtime::Engine,
    backstop: Option<Duration>,
}

impl Sandbox {
    pub fn new(options: &Options) -> anyhow::Result<Self> {
        let mut config = wasmtime::Config::new();
        config
            .consume_fuel(true)
            .epoch_interruption(options.backstop.is_some())
            .cranelift_nan_canonicalization(true)
            .relaxed_simd_deterministic(true)
            .max_wasm_stack(limits::STACK_BYTES)
            .wasm_backtrace_details(wasmtime::WasmBacktraceDetails::Disable)
            .wasm_backtrace_max_frames(Some(limits::BACKTRACE_FRAMES))
            .cache(options.cache_dir.as_deref().and_then(cache));
        let engine = wasmtime::Engine::new(&config)
            .map_err(|error| anyhow::anyhow!("cannot set up the sandbox: {error:#}"))?;
        if options.backstop.is_some() {
            let weak = engine.weak();
            std::thread::Builder::new().name("backstop".into()).spawn(move || {
                while weak.upgrade().inspect(wasmtime::Engine::increment_epoch).is_some() {
                    std::thread::sleep(TICK);
                }
            })?;
        }
        Ok(Self { engine, backstop: options.backstop })
    }

    /// Only ever from WebAssembly: precompiled code would run unchecked.
    pub fn compile(&self, bytes: Arc<[u8]>) -> Result<Component, LoadError> {
        refusal::check_header(&bytes)?;
        let component = wasmtime::component::Component::from_binary(&self.engine, &bytes)
            .map_err(refusal::invalid)?;
        refusal::check_world(&self.engine, &component)?;

        let mut linker = Linker::new(&self.engine);
        let linked =
            bindings::JobPolicy::add_to_linker::<_, HasSelf<_>>(&mut linker, |host: &mut Host| {
                host
            })
            .and_then(|()| wasi::add_to_linker(&mut linker, &component))
            .and_then(|()| linker.instantiate_pre(&component))
            .and_then(bindings::JobPolicyPre::new);
        let code = Code { pre: linked.map_err(refusal::mismatch)?, backstop: self.backstop };
        let description = Guest::start(&code, "")
            .and_then(|mut guest| guest.describe())
            .map_err(LoadError::Fault)?;
        let description = Arc::new(Description::check(description)?);
        Ok(Component { code, description, hash: content_hash(&bytes), bytes })
    }
}

/// A cache that cannot be set up only costs time.
fn cache(directory: &Path) -> Option<wasmtime::Cache> {
    let mut config = wasmtime::CacheConfig::new();
    config.with_directory(directory).with_files_total_size_soft_limit(CACHE_BYTES);
    wasmtime::Cache::new(config)
        .inspect_err(|error| tracing::warn!("compiled policies are not cached: {error:#}"))
        .ok()
}

pub fn content_hash(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

#[derive(Clone)]
struct Code {
    pre: bindings::JobPolicyPre<Host>,
    backstop: Option<Duration>,
}

/// A compiled job policy that has not been given parameters.
#[derive(Clone)]
pub struct Component {
    code: Code,
    pub description: Arc<Description>,
    pub hash: String,
    pub bytes: Arc<[u8]>,
}

impl Component {
    /// Both the declared types and the policy itself must accept the settings.
    pub fn configure(&self, given: &[Setting]) -> Result<Arc<Configured>, LoadError> {
        let settings = self.description.resolve(given)?;
        let parameters = parameters::spell_out(&settings);
        let identity = Identity {
            name: self.description.name.clone(),
            version: self.description.version.clone(),
            hash: self.hash.clone(),
            parameters_hash: content_hash(serde_json::json!(parameters).to_string().as_bytes()),
            parameters,
        };
        let policy = Configured { code: self.code.clone(), settings, identity: Arc::new(identity) };
        policy.start().map_err(LoadError::Fault)?.map_err(LoadError::Refused)?;
        Ok(Arc::new(policy))
    }
}

/// A component with its parameters.
pub struct Configured {
    code: Code,
    settings: Vec<wit::base::Setting>,
    identity: Arc<Identity>,
}

impl Configured {
    fn start(&self) -> Result<Result<Guest, String>, Fault> {
        let mut guest = Guest::start(&self.code, &self.identity.name)?;
        Ok(guest.configure(&self.settings)?.map(|()| guest))
    }
}

impl Policy for Configured {
    fn identity(&self) -> &Arc<Identity> {
        &self.identity
    }

    fn instantiate(&self) -> Result<Box<dyn Instance>, Fault> {
        let refused = |reason| {
            Fault::new(crate::engine::FaultKind::Trap, format!("it refused its settings: {reason}"))
        };
        Ok(Box::new(self.start()?.map_err(refused)?))
    }
}
