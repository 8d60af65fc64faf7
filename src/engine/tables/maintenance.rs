//! Compacts and indexes a table in the background, one job at a time, for as long as it needs that.

use std::sync::Arc;
use std::time::Duration;

use tenside_core::backend::Cancel;
use tenside_core::error::{Reason, Result};
use tenside_tables::{Job, Table};

use crate::arena::{Binding, Caller, Changes, Conditions, Value, is_shared};
use crate::engine::Call;

/// After these, a job that finds no memory or no disk waits for the table's next write.
const RETRY_DELAYS: [Duration; 3] = [
    Duration::from_millis(100),
    Duration::from_secs(1),
    Duration::from_secs(5),
];

impl Call {
    /// Starts on the jobs of a table that has just been written to, unless they are being done.
    pub(in crate::engine) fn maintain(&self, name: &str, binding: &Binding) {
        let Value::Table(table) = &binding.value else {
            return;
        };
        let call = match is_shared(name) {
            true => self.engine.call(Caller::SERVER, None),
            false => Ok(self.detached()),
        };
        if let Ok(call) = call
            && table.has_job(&self.scope.budget_for(name))
            && table.begin_maintenance()
        {
            tokio::spawn(call.do_jobs(name.into(), table.without_rows()));
        }
    }

    async fn do_jobs(self, name: Arc<str>, lineage: Table) {
        let mut delays = RETRY_DELAYS.iter();
        loop {
            let Some((job, is_stored)) = self.next_job(&name, &lineage) else {
                lineage.end_maintenance();
                // A write may have come between the last look and now.
                match self.next_job(&name, &lineage).is_some() && lineage.begin_maintenance() {
                    true => continue,
                    false => return,
                }
            };
            let Err(error) = self.do_job(&name, job, is_stored).await else {
                delays = RETRY_DELAYS.iter();
                continue;
            };
            match delays.next().filter(|_| error.reason != Reason::Draining) {
                Some(&delay) => tokio::time::sleep(delay).await,
                None => {
                    if error.reason != Reason::Draining {
                        tracing::warn!(table = ?name, %error, "cannot compact or index a table");
                    }
                    return lineage.end_maintenance();
                }
            }
        }
    }

    /// Also gives whether the table is in the store.
    fn next_job(&self, name: &str, lineage: &Table) -> Option<(Job, bool)> {
        let binding = self.find(name, &Conditions::new()).ok()?;
        let table = binding.table(name).ok();
        let table = table.filter(|table| table.is_version_of(lineage))?;
        let job = table.next_job(&self.scope.budget_for(name))?;
        Some((job, binding.is_stored))
    }

    async fn do_job(&self, name: &Arc<str>, job: Job, is_stored: bool) -> Result<()> {
        let engine = self.engine.clone();
        let budget = self.scope.budget_for(name);
        let cost = job.cost();
        let run = move |cancel: &Cancel| job.run(engine.resources(&budget, cancel));
        let Some(write) = self.compute(cost, run).await? else {
            return Ok(());
        };
        if is_stored {
            self.write_files(write.storage()).await?;
        }
        let changes = Changes {
            writes: vec![(name.clone(), write)],
            ..Changes::default()
        };
        self.commit(changes).await.map(drop)
    }
}
