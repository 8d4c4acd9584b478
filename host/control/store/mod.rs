//! The database. Whatever a call has written is on disk when it returns.

mod documents;
mod opening;
mod usage;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use documents::StoredDrain;
pub use documents::{StoredChange, StoredPolicy, WeightChange};
use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ToSql, ValueRef};
use rusqlite::{Connection, OpenFlags, Params, Row, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use usage::Use;

use super::record::Record;
use crate::api::{Change, Drain};
use crate::control::account::Account;
use crate::model::{JobId, Program, Time};

pub const CHANGES_KEPT: usize = 2_000;
/// Deletes the weights from before the oldest job that is kept, except for each tenant's last.
const FORGET_WEIGHTS: &str = "
    WITH old AS (
        SELECT id, weighing ->> 'tenant' AS tenant FROM weights
        WHERE (weighing ->> 'at') * 1e6 < (SELECT submitted_us FROM jobs ORDER BY id LIMIT 1)
    )
    DELETE FROM weights
    WHERE id IN (SELECT id FROM old) AND id NOT IN (SELECT max(id) FROM old GROUP BY tenant)";
/// Selects the columns that [`record`] reads.
const JOBS: &str = "SELECT id, owner, submitted_us, request, progress FROM jobs";

const PROGRAM_OF_JOB: &str = "SELECT max(first_job) FROM programs WHERE first_job <= ?1";
/// Deletes an environment as soon as all of its jobs have ended, since environments hold secrets.
static DELETE_ENVIRONMENT: LazyLock<String> = LazyLock::new(|| {
    format!(
        "UPDATE programs SET program = json_set(program, '$.environment', json_array())
         WHERE first_job = ({PROGRAM_OF_JOB}) AND NOT EXISTS (
             SELECT 1 FROM jobs WHERE sequence IS NULL AND id BETWEEN first_job AND last_job
         )"
    )
});
static DELETE_PROGRAM: LazyLock<String> = LazyLock::new(|| {
    format!(
        "DELETE FROM programs WHERE first_job = ({PROGRAM_OF_JOB})
         AND NOT EXISTS (SELECT 1 FROM jobs WHERE id BETWEEN first_job AND last_job)"
    )
});

pub struct Store(Connection);

/// Everything that a daemon needs at its start.
pub struct Contents {
    /// The records, in order of id.
    pub jobs: Vec<Record>,
    /// The highest id that was ever given out.
    pub last_id: JobId,
    /// The policies, with each world's active one first.
    pub policies: Vec<StoredPolicy>,
    pub shadow: Option<StoredPolicy>,
    /// The changes of policy, oldest first.
    pub history: Vec<Change>,
    pub drains: BTreeMap<String, Drain>,
    /// The services' definitions, which only serving can read.
    pub services: Vec<serde_json::Value>,
    /// The changes of weight, oldest first.
    pub weights: Vec<WeightChange>,
    pub blobs: Vec<(String, Arc<[u8]>)>,
    /// When the database was migrated from format 1, under which checkpoints did not expire.
    pub migrated: Option<Time>,
}

/// One job, or an array of them with consecutive ids.
pub struct NewJobs<'a> {
    pub records: Vec<&'a Record>,
    pub account: &'a Account,
    pub program: &'a Program,
}

/// What to write in one transaction.
#[derive(Default)]
pub struct Changes<'a> {
    pub new_jobs: Vec<NewJobs<'a>>,
    /// Jobs that a cluster runs, or whose requests have changed. Each replaces any job with its id.
    pub found_jobs: Vec<&'a Record>,
    pub jobs: Vec<&'a Record>,
    pub policies: Option<Vec<StoredPolicy>>,
    /// The changes of policy, oldest first.
    pub history: &'a [Change],
    pub blobs: Vec<(&'a str, &'a [u8])>,
    pub weights: &'a [WeightChange],
    /// Ended jobs whose records are deleted.
    pub forgotten: &'a [JobId],
}

impl Store {
    /// Opens a connection for reading, beside the one that writes.
    pub fn reader(path: &Path) -> Result<Self> {
        let connection = Connection::open_with_flags(
            path,
            OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX,
        )?;
        connection.busy_timeout(Duration::from_secs(5))?;
        Ok(Self(connection))
    }

    fn contents(&self) -> Result<Contents> {
        let mut policies: Vec<StoredPolicy> = self.documents("appointment", "policies")?;
        let drain = |row: &Row| Ok((row.get(0)?, json::<StoredDrain>(row, 1)?.into()));
        let history: Vec<StoredChange> = self.documents("change", "changes")?;
        let blob = |row: &Row| Ok((row.get(0)?, row.get::<_, Vec<u8>>(1)?.into()));
        let time = |row: &Row| Ok(Time(row.get::<_, i64>(0)? as u64));
        let last_id = "SELECT max(seq) FROM sqlite_sequence WHERE name = 'jobs'";
        Ok(Contents {
            jobs: self.jobs()?,
            last_id: self.0.query_row(last_id, [], |row| row.get(0))?,
            shadow: policies.pop_if(|last| last.is_shadow),
            policies,
            history: history.into_iter().map(Change::from).collect(),
            drains: self.all("SELECT name, drain FROM drains", [], drain)?.into_iter().collect(),
            services: self.documents("definition", "services")?,
            weights: self.documents("weighing", "weights")?,
            migrated: self.all("SELECT at_us FROM migrations WHERE format = 2", [], time)?.pop(),
            blobs: self.all("SELECT policy, bytes FROM blobs", [], blob)?,
        })
    }

    /// Reads a column of JSON, in the order of the table's key.
    fn documents<T: DeserializeOwned>(&self, column: &str, table: &str) -> Result<Vec<T>> {
        self.all(&format!("SELECT {column} FROM {table} ORDER BY rowid"), [], |row| json(row, 0))
    }

    pub fn path(&self) -> &str {
        self.0.path().unwrap_or_default()
    }

    pub fn jobs(&self) -> Result<Vec<Record>> {
        self.all(&format!("{JOBS} ORDER BY id"), [], record)
    }

    /// Visits the ended jobs among some ids until `visit` returns false. They are read one at a
    /// time.
    pub fn visit_ended(
        &self,
        ids: RangeInclusive<JobId>,
        newest_first: bool,
        mut visit: impl FnMut(Record) -> bool,
    ) -> Result<()> {
        let order = if newest_first { "DESC" } else { "ASC" };
        let ended = "id BETWEEN ?1 AND ?2 AND +sequence IS NOT NULL";
        let mut select = self.0.prepare(&format!("{JOBS} WHERE {ended} ORDER BY id {order}"))?;
        for row in select.query_map([ids.start(), ids.end()], record)? {
            if !visit(row?) {
                break;
            }
        }
        Ok(())
    }

    /// Returns the ended jobs with these sequence numbers, in that order.
    pub fn ended(&self, sequences: std::ops::Range<u64>) -> Result<Vec<Record>> {
        let sql = format!("{JOBS} WHERE sequence >= ?1 AND sequence < ?2 ORDER BY sequence");
        self.all(&sql, [sequences.start as i64, sequences.end as i64], record)
    }

    pub fn job(&self, id: JobId) -> Result<Option<Record>> {
        Ok(self.all(&format!("{JOBS} WHERE id = ?1"), [id], record)?.pop())
    }

    pub fn program(&self, id: JobId) -> Result<(Account, Program)> {
        let mut select = self.0.prepare_cached(&format!(
            "SELECT account, program FROM programs WHERE first_job = ({PROGRAM_OF_JOB})"
        ))?;
        Ok(select.query_row([id], |row| Ok((json(row, 0)?, json(row, 1)?)))?)
    }

    pub fn write(&mut self, changes: &Changes) -> Result<()> {
        let transaction = self.0.transaction()?;
        let run =
            |sql: &str, values: &[&dyn ToSql]| transaction.prepare_cached(sql)?.execute(values);
        for NewJobs { records, account, program } in &changes.new_jobs {
            let Some((first, last)) = records.first().zip(records.last()) else { continue };
            for Record { id, owner, submitted, request, progress } in records {
                run(
                    "INSERT INTO jobs VALUES (?1, ?2, ?3, ?4, ?5, NULL)",
                    params![id, owner, submitted.0 as i64, Json(request), Json(progress)],
                )?;
            }
            run(
                "INSERT INTO programs VALUES (?1, ?2, ?3, ?4)",
                params![first.id, last.id, Json(account), Json(program)],
            )?;
        }
        for Record { id, owner, submitted, request, progress } in &changes.found_jobs {
            // A cluster can queue a job again after it has ended.
            usage::keep(&transaction, *id)?;
            run(
                "INSERT OR REPLACE INTO jobs VALUES (?1, ?2, ?3, ?4, ?5, NULL)",
                params![id, owner, submitted.0 as i64, Json(request), Json(progress)],
            )?;
        }
        for Record { id, progress, .. } in &changes.jobs {
            let sequence = progress.ending.map(|ending| ending.sequence as i64);
            run(
                "UPDATE jobs SET progress = ?2, sequence = ?3 WHERE id = ?1",
                params![id, Json(progress), sequence],
            )?;
            if sequence.is_some() {
                run(&DELETE_ENVIRONMENT, params![id])?;
            }
        }
        for id in changes.forgotten {
            usage::keep(&transaction, *id)?;
            run("DELETE FROM jobs WHERE id = ?1", params![id])?;
            run(&DELETE_PROGRAM, params![id])?;
        }
        if let Some(policies) = &changes.policies {
            run("DELETE FROM policies", params![])?;
            for (policy, rank) in policies.iter().zip(0..) {
                run("INSERT INTO policies VALUES (?1, ?2)", params![rank, Json(policy)])?;
            }
        }
        for change in changes.history.iter().cloned().map(StoredChange::from) {
            run("INSERT INTO changes (change) VALUES (?1)", params![Json(change)])?;
            run(
                "DELETE FROM changes WHERE id <= last_insert_rowid() - ?1",
                params![CHANGES_KEPT as i64],
            )?;
        }
        for (policy, bytes) in &changes.blobs {
            run("INSERT OR REPLACE INTO blobs VALUES (?1, ?2)", params![policy, bytes])?;
        }
        for weighing in changes.weights {
            run("INSERT INTO weights (weighing) VALUES (?1)", params![Json(weighing)])?;
        }
        if !changes.weights.is_empty() {
            run(FORGET_WEIGHTS, params![])?;
        }
        if !changes.forgotten.is_empty() {
            // Each step gives one free page back to the file system.
            let mut vacuum = transaction.prepare_cached("PRAGMA incremental_vacuum")?;
            vacuum.query_map([], |_| Ok(()))?.try_for_each(|step| step)?;
        }
        Ok(transaction.commit()?)
    }

    pub fn change_services(
        &mut self,
        added: &[(&str, impl Serialize)],
        removed: &[String],
    ) -> Result<()> {
        let transaction = self.0.transaction()?;
        for name in removed.iter().map(String::as_str).chain(added.iter().map(|&(name, _)| name)) {
            transaction.execute("DELETE FROM services WHERE name = ?1", [name])?;
        }
        for (name, definition) in added {
            transaction.execute(
                "INSERT INTO services (name, definition) VALUES (?1, ?2)",
                params![name, Json(definition)],
            )?;
        }
        Ok(transaction.commit()?)
    }

    pub fn set_drains(&mut self, drains: &BTreeMap<String, Drain>) -> Result<()> {
        let transaction = self.0.transaction()?;
        transaction.execute("DELETE FROM drains", [])?;
        for (name, drain) in drains {
            let drain = StoredDrain::from(drain.clone());
            transaction
                .execute("INSERT INTO drains VALUES (?1, ?2)", params![name, Json(drain)])?;
        }
        Ok(transaction.commit()?)
    }

    /// Leaves everything in the one file, which can then be copied alone.
    pub fn close(self) {
        // If this fails the log stays beside the database, and the next start reads it.
        _ = self
            .0
            .set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false);
    }

    fn all<T>(
        &self,
        sql: &str,
        values: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        Ok(self.0.prepare(sql)?.query_map(values, read)?.collect::<rusqlite::Result<_>>()?)
    }
}

fn record(row: &Row) -> rusqlite::Result<Record> {
    let submitted = Time(row.get::<_, i64>(2)? as u64);
    Ok(Record {
        id: row.get(0)?,
        owner: row.get(1)?,
        submitted,
        request: json(row, 3)?,
        progress: json(row, 4)?,
    })
}

fn json<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    row.get(column).map(|Json(value)| value)
}

struct Json<T>(T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, to: Assign<'_>) -> rusqlite::Result<()> {
        serde_json::to_string(&self.0)
            .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?
            .to_sql(to)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}

impl ToSql for JobId {
    fn to_sql(&self, to: Assign<'_>) -> rusqlite::Result<()> {
        i64::try_from(self.0).unwrap_or(i64::MAX).to_sql(to)
    }
}

impl FromSql for JobId {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_i64().map(|id| Self(id as u64))
    }
}
