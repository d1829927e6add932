//! Loads table definitions at connection time, and reloads them after DDL.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use rowmill_core::record::TableName;
use rowmill_core::source::{SchemaChange, SourceBatch, SourceEvent, SourceState};

use super::{
    STATE_KEY_PREFIX, StoredTableState, TableRegistry, TableState, UNREADABLE_RETRY_INTERVAL,
    describe_missing_table, format_state_key,
};
use crate::source::mysql::ddl::{DdlOutcome, assess_ddl};
use crate::source::mysql::definition::{Definition, ForeignKeyFilter};
use crate::source::mysql::position::Position;
use crate::source::mysql::schema::Schema;
use crate::source::mysql::statement::DdlEffect;

impl TableRegistry {
    /// Emits the schema of every table at `position`. If `has_log_gap`, the stored definitions are stale.
    pub async fn load_tables(
        &mut self,
        source_state: &SourceState,
        position: &Position,
        has_log_gap: bool,
        batch: &mut SourceBatch,
    ) -> Result<()> {
        let mut stored_states = BTreeMap::new();
        for (_, bytes) in source_state.iter().filter(|(key, _)| key.starts_with(STATE_KEY_PREFIX)) {
            let (name, state): (TableName, StoredTableState) = postcard::from_bytes(bytes)?;
            stored_states.insert(name, state);
        }
        self.charsets.load_collations(source_state)?;
        let existing_tables = self.session.list_tables().await?;
        self.check_missing_tables(&existing_tables, &stored_states)?;

        let mut pending_tables: Vec<TableName> = stored_states
            .keys()
            .chain(&existing_tables)
            .filter(|name| self.is_routed(name))
            .cloned()
            .collect();
        pending_tables.reverse();
        while let Some(name) = pending_tables.pop() {
            if self.watched_tables.contains_key(&name) {
                continue;
            }
            match stored_states.remove(&name) {
                Some(StoredTableState::Known(definition)) if !has_log_gap => {
                    self.restore_table(&name, definition, batch).await?;
                }
                Some(StoredTableState::Absent) if !has_log_gap && !existing_tables.contains(&name) => {
                    self.watched_tables.insert(name.clone(), TableState::Absent);
                }
                Some(_) => self.reload_table(&name, Some(DdlEffect::ChangesRows), position, batch).await?,
                None => self.reload_table(&name, None, position, batch).await?,
            }
            pending_tables.extend(self.find_unwatched_parents(&name));
        }
        batch.state_changes.extend(stored_states.keys().map(|name| (format_state_key(name), None)));
        batch.events.extend(stored_states.into_keys().map(SourceEvent::Dropped));
        Ok(())
    }

    async fn restore_table(
        &mut self,
        name: &TableName,
        definition: Definition,
        batch: &mut SourceBatch,
    ) -> Result<()> {
        match self.build_schema(name, definition, batch).await {
            Ok(schema) => {
                batch
                    .events
                    .push(SourceEvent::TableSchema(Arc::clone(&schema.table), SchemaChange::Unchanged));
                self.watched_tables.insert(name.clone(), TableState::Known(schema));
                Ok(())
            }
            Err(error) => self.mark_unreadable(name, error, UNREADABLE_RETRY_INTERVAL, batch),
        }
    }

    async fn build_schema(
        &mut self,
        name: &TableName,
        definition: Definition,
        batch: &mut SourceBatch,
    ) -> Result<Arc<Schema>> {
        let schema = self.charsets.build_schema(&mut self.session, name, definition, &self.patterns).await?;
        for (key, bytes) in self.charsets.unsaved_collations.drain(..) {
            batch.state_changes.push((key, Some(bytes)));
        }
        Ok(schema)
    }

    fn check_missing_tables(
        &self,
        existing_tables: &[TableName],
        stored_states: &BTreeMap<TableName, StoredTableState>,
    ) -> Result<()> {
        let mut errors = Vec::new();
        for pattern in &self.patterns {
            if existing_tables.iter().any(|name| pattern.matches(name)) {
                continue;
            }
            if pattern.is_exact()
                && !self.allows_missing_tables
                && !stored_states.contains_key(&pattern.qualified_name)
            {
                errors.push(describe_missing_table(pattern, existing_tables));
            } else {
                tracing::warn!(
                    location = %pattern.location,
                    pattern = %pattern.qualified_name,
                    "the source has no table that matches the pattern; the route waits for one"
                );
            }
        }
        ensure!(errors.is_empty(), errors.join("\nerror: "));
        Ok(())
    }

    fn find_children(&self, parent: &TableName) -> Vec<TableName> {
        self.find_tables(|state| {
            let TableState::Known(schema) = state else { return false };
            schema.definition.foreign_keys.iter().any(|foreign_key| foreign_key.parent == *parent)
        })
    }

    fn find_unwatched_parents(&self, name: &TableName) -> Vec<TableName> {
        let Some(TableState::Known(schema)) = self.watched_tables.get(name) else { return Vec::new() };
        let parents = schema.definition.foreign_keys.iter().map(|foreign_key| foreign_key.parent.clone());
        parents.filter(|parent| !self.watched_tables.contains_key(parent)).collect()
    }

    /// Reloads a table after DDL that ends at `position`, along with the tables related by foreign keys,
    /// and emits the resulting events.
    pub async fn reload_with_related_tables(
        &mut self,
        name: &TableName,
        effect: DdlEffect,
        position: &Position,
        batch: &mut SourceBatch,
    ) -> Result<()> {
        self.reload_table(name, Some(effect), position, batch).await?;
        let mut parents = self.find_unwatched_parents(name);
        // Renaming a parent updates the foreign keys of its children, without a statement that names them.
        if effect == DdlEffect::ChangesRows {
            for child in self.find_children(name) {
                self.reload_table(&child, Some(DdlEffect::MetadataOnly), position, batch).await?;
                parents.extend(self.find_unwatched_parents(&child));
            }
        }
        while let Some(parent) = parents.pop() {
            self.reload_table(&parent, None, position, batch).await?;
            parents.extend(self.find_unwatched_parents(&parent));
        }
        Ok(())
    }

    /// Reloads one table's definition. `effect` is `None` for a table that is loaded for the first time.
    async fn reload_table(
        &mut self,
        name: &TableName,
        effect: Option<DdlEffect>,
        position: &Position,
        batch: &mut SourceBatch,
    ) -> Result<()> {
        let was_unreadable = matches!(self.watched_tables.get(name), Some(TableState::Unreadable(_)));
        let effect = if was_unreadable { Some(DdlEffect::ChangesRows) } else { effect };
        match self.update_definition(name, effect, position, batch).await {
            Ok(()) => Ok(()),
            Err(error) => self.mark_unreadable(name, error, UNREADABLE_RETRY_INTERVAL, batch),
        }
    }

    async fn update_definition(
        &mut self,
        name: &TableName,
        effect: Option<DdlEffect>,
        position: &Position,
        batch: &mut SourceBatch,
    ) -> Result<()> {
        self.server_info.ensure_database_is_logged(&name.database)?;
        let logs_cascades = self.server_info.logs_cascades;
        let filter = if logs_cascades { ForeignKeyFilter::None } else { ForeignKeyFilter::Cascading };
        let definition = Definition::read(&mut self.session, name, filter).await?;
        self.lookahead.scan_binlog(&mut self.session, &mut self.charsets, position).await?;
        let later_ddl_end = self.lookahead.find_last_change(name, self.get_name_comparator()).cloned();
        let may_lack_foreign_keys =
            !logs_cascades && self.lookahead.has_foreign_key_drop(name, self.get_name_comparator());
        let old_schema = match self.watched_tables.get(name) {
            Some(TableState::Known(schema)) => Some(Arc::clone(schema)),
            _ => None,
        };
        let old_definition = old_schema.as_ref().map(|schema| &schema.definition);
        let keeps_columns = effect.is_some_and(|effect| effect <= DdlEffect::DropsForeignKey);

        let (state, stored_state) = match (later_ddl_end, definition) {
            (Some(_), _) if keeps_columns && old_definition.is_some() => return Ok(()),
            (Some(ddl_end), _) => (TableState::SchemaUnknown(ddl_end), StoredTableState::SchemaUnknown),
            (None, None) => {
                batch.events.push(SourceEvent::Dropped(name.clone()));
                (TableState::Absent, StoredTableState::Absent)
            }
            (None, Some(definition)) => {
                let definition = Definition { may_lack_foreign_keys, ..definition };
                // Cascades along a foreign key that was dropped before it could be read were not detected.
                let may_have_missed_cascades =
                    old_definition.is_some_and(|old| old.may_lack_foreign_keys) && !may_lack_foreign_keys;
                let effect = if may_have_missed_cascades { Some(DdlEffect::ChangesRows) } else { effect };
                let needs_collations =
                    self.patterns.iter().any(|pattern| pattern.needs_collations && pattern.matches(name));
                let schema_change = match assess_ddl(effect, old_definition, &definition, needs_collations) {
                    DdlOutcome::Unchanged => return Ok(()),
                    DdlOutcome::RowsChanged => {
                        batch.events.push(SourceEvent::Rewritten {
                            table: name.clone(),
                            reason: format!("DDL changed its rows at {position}"),
                        });
                        return Ok(());
                    }
                    DdlOutcome::SameValues => SchemaChange::Unchanged,
                    DdlOutcome::Created => SchemaChange::Created,
                    DdlOutcome::ColumnsChanged { unchanged_columns } => SchemaChange::Changed {
                        reason: format!("its definition or its rows changed at {position}"),
                        unchanged_columns,
                    },
                };
                let schema = self.build_schema(name, definition.clone(), batch).await?;
                batch.events.push(SourceEvent::TableSchema(Arc::clone(&schema.table), schema_change));
                (TableState::Known(schema), StoredTableState::Known(definition))
            }
        };
        // A wildcard can match unboundedly many dropped tables, so `Absent` is stored only for exact names.
        let is_named_exactly = self.patterns.iter().any(|pattern| pattern.qualified_name == *name);
        let should_store = is_named_exactly || !matches!(stored_state, StoredTableState::Absent);
        let serialized_state =
            if should_store { Some(postcard::to_stdvec(&(name, stored_state))?) } else { None };
        batch.state_changes.push((format_state_key(name), serialized_state));
        self.watched_tables.insert(name.clone(), state);
        self.update_deadlines();
        Ok(())
    }
}
