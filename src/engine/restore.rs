//! Brings back what the store holds as the server starts, and stores what callers bind from then on.

use std::sync::Arc;

use tenside_core::backend::Cancel;
use tenside_core::error::Result;

use super::{Call, Engine};
use crate::arena::{Binding, Caller, Changes, Conditions, Value};
use crate::store::{Contents, Store};

impl Engine {
    /// It comes after the preload files, whose names give way to stored ones.
    pub(crate) async fn restore(self: &Arc<Self>, store: Store, contents: Contents) -> Result<()> {
        let call = self.call(Caller::SERVER, None)?;
        let store = self.store.get_or_init(|| Arc::new(store));
        let restored = call.restore(store.clone(), contents).await;
        restored.map_err(|error| store.cannot_restore(error))
    }
}

impl Call {
    async fn restore(&self, store: Arc<Store>, contents: Contents) -> Result<()> {
        let preloaded = self.scope.read(&Conditions::new(), |names| {
            let bound = contents.names().filter(|name| names.get(name).is_some());
            Ok(bound.map(String::from).collect::<Vec<_>>())
        })?;
        for name in &preloaded {
            tracing::warn!(
                ?name,
                "a caller stored this name, so its stored value replaces the one from --model or --preload; release it to use that one"
            );
        }
        let release = Changes {
            release: preloaded,
            ..Changes::default()
        };
        self.commit(release).await?;

        let source = store.clone();
        let sort = move |_: &Cancel| {
            let mut names = contents.by_name()?;
            Ok((source.take_models(&mut names)?, names))
        };
        let (models, others) = self.blocking(sort).await?;
        let mut restored = Vec::new();
        for (name, version, files) in models {
            let imported = self.import_stored(&name, files).await;
            let program = imported.map_err(|error| error.context(format!("{name:?}")))?;
            restored.push((name, version, Value::Program(program)));
        }
        let resident = self.scope.read(&Conditions::new(), |names| {
            let values = names.under("shared/").map(|(_, binding)| &binding.value);
            Ok(values.flat_map(Value::data).cloned().collect())
        })?;
        let engine = self.engine.clone();
        let load = move |cancel: &Cancel| {
            let resources = engine.resources(&engine.arena.budget, cancel);
            store.restore(others, resident, resources, engine.scheduler.threads())
        };
        restored.extend(self.blocking(load).await?);

        let count = restored.len();
        let mut tables = Vec::new();
        for (name, version, value) in restored {
            let binding = Binding {
                version,
                is_stored: true,
                value,
            };
            if matches!(binding.value, Value::Table(_)) {
                tables.push((name.clone(), binding.clone()));
            }
            self.engine.arena.restore(name, binding)?;
        }
        for (name, binding) in &tables {
            self.maintain(name, binding);
        }
        if count > 0 {
            tracing::info!(names = count, "loaded the store");
        }
        Ok(())
    }
}
