//! Who submits a job. The answer is kept briefly, so that a sweep does not ask the directory service
//! about each of its jobs.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::control::account::Account;
use crate::control::config::Config;
use crate::control::failure::Failure;
use crate::control::membership::tenant_of;
use crate::control::routes::Caller;

/// How long a user who has left a group can still submit as its member.
const KEPT_FOR: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Submitter {
    pub account: Account,
    pub groups: Vec<String>,
    pub tenant: String,
}

/// The latest submitter who was not refused.
#[derive(Default)]
pub struct LastSubmitter(Mutex<Option<Lookup>>);

struct Lookup {
    at: Instant,
    caller: Caller,
    asked_tenant: Option<String>,
    config: Arc<Config>,
    found: Submitter,
}

impl LastSubmitter {
    pub async fn look_up(
        &self,
        caller: Caller,
        asked_tenant: Option<String>,
        config: Arc<Config>,
    ) -> Result<Submitter, Failure> {
        let last = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(last) = &*last()
            && (last.caller, &last.asked_tenant) == (caller, &asked_tenant)
            && Arc::ptr_eq(&last.config, &config)
            && last.at.elapsed() < KEPT_FOR
        {
            return Ok(last.found.clone());
        }
        let at = Instant::now();
        let look_up = move |account: Account| {
            let tenant = tenant_of(&account, asked_tenant.as_deref(), &config.tenants)?;
            let found = Submitter { groups: account.group_names(), account, tenant };
            Ok::<_, String>(Lookup { at, caller, asked_tenant, config, found })
        };
        let lookup = caller.look_up(look_up).await?.map_err(Failure::forbidden)?;
        Ok(last().insert(lookup).found.clone())
    }
}
