//! The lookup tables that the routes need.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};

use super::context::{BoundTable, CoercedLookup, LookupBinding};
use super::table::{LookupDeclaration, LookupTable};
use crate::derived::is_derived;
use crate::ids::{ConsumerKey, LookupScope, LookupTableKey, SubscriptionId};
use crate::record::{Coercion, Table, TableName};
use crate::settings::{DefaultDatabase, SourceLocation, TablePattern};
use crate::source::TableRequirement;

/// A lookup, with the location of the transform that declared it.
pub type DeclaredLookup = (LookupDeclaration, SourceLocation);

/// Serves all lookups of one table by the same columns, with the same coercions.
pub struct LookupTableSpec {
    pub tables: TablePattern,
    /// The declaration, with the union of the columns of all served lookups.
    pub declaration: LookupDeclaration,
    /// Empty if each column is compared by its own type.
    pub coercions: Vec<Coercion>,
    /// Keyed by `get_instance_key`.
    pub instances: BTreeMap<String, LookupTableInstance>,
}

/// The lookup table for one source table.
#[derive(Default)]
pub struct LookupTableInstance {
    pub table: Option<Arc<LookupTable>>,
    pub subscription: Option<SubscriptionId>,
    /// The reason that the table cannot be looked up with its current definition.
    pub problem: Option<String>,
}

impl LookupTableSpec {
    /// Builds the specs without coercions for `lookups`.
    pub fn collect<'a>(
        lookups: impl Iterator<Item = &'a DeclaredLookup>,
        default_database: &DefaultDatabase,
    ) -> Result<Vec<Self>> {
        let mut specs: Vec<Self> = Vec::new();
        for (declaration, location) in lookups {
            if let Some(spec) = specs.iter_mut().find(|spec| spec.serves(declaration)) {
                spec.add_columns(declaration.columns.as_deref());
                continue;
            }
            let mut name = TableName::parse(&declaration.table);
            if let Some(pattern) = &declaration.database_pattern {
                name.database.clone_from(pattern);
            }
            let mut tables = TablePattern::new(name, default_database, location.clone())
                .with_context(|| location.to_string())?;
            tables.lookup_columns.clone_from(&declaration.by);
            tables.needs_collations = true;
            specs.push(Self {
                tables,
                declaration: declaration.clone(),
                coercions: Vec::new(),
                instances: BTreeMap::new(),
            });
        }
        Ok(specs)
    }

    /// Adds `names` to the stored columns. `None` selects all columns.
    fn add_columns(&mut self, names: Option<&[String]>) {
        let Some((columns, names)) = self.declaration.columns.as_mut().zip(names) else {
            self.declaration.columns = None;
            return;
        };
        for name in names {
            if !columns.contains(name) {
                columns.push(name.clone());
            }
        }
    }

    /// Builds the spec for `lookup`. Returns `None` if `specs` already has it, or lacks the uncoerced spec.
    pub fn make_coerced(specs: &[Self], lookup: &CoercedLookup) -> Option<Self> {
        let mut related = specs.iter().filter(|spec| spec.declaration.get_id() == lookup.id);
        let uncoerced = related.next()?;
        related.all(|spec| spec.coercions != lookup.coercions).then(|| Self {
            tables: uncoerced.tables.clone(),
            declaration: uncoerced.declaration.clone(),
            coercions: lookup.coercions.clone(),
            instances: BTreeMap::new(),
        })
    }

    pub fn serves(&self, declaration: &LookupDeclaration) -> bool {
        let own = &self.declaration;
        own.table == declaration.table
            && own.database_pattern == declaration.database_pattern
            && own.by == declaration.by
    }

    pub fn is_derived(&self) -> bool {
        is_derived(&self.tables.qualified_name)
    }

    pub fn is_used_by_any(&self, lookups: &[DeclaredLookup]) -> bool {
        lookups.iter().any(|(declaration, _)| self.serves(declaration))
    }

    pub fn get_key(&self) -> LookupTableKey {
        let scope = match &self.declaration.database_pattern {
            Some(pattern) => LookupScope::OwnDatabase(pattern),
            None if self.declaration.table.contains('.') => LookupScope::NamedDatabase,
            None => LookupScope::DefaultDatabase,
        };
        LookupTableKey::new(
            &self.declaration.by,
            &scope,
            &self.coercions.iter().map(Coercion::get_name).collect::<Vec<&str>>(),
        )
    }

    pub fn to_requirement(&self) -> TableRequirement {
        let LookupDeclaration { table, columns, by, .. } = &self.declaration;
        TableRequirement {
            consumer: ConsumerKey::for_lookup(table, columns.as_deref(), &self.get_key()),
            description: format!(
                "the lookup of {} in {table} by {}",
                columns.as_ref().map_or("all columns".to_owned(), |names| names.join(", ")),
                by.join(", ")
            ),
            pattern: self.tables.clone(),
        }
    }

    /// Selects the instance that the rows of `database` look up.
    pub fn get_instance_key<'a>(&self, database: &'a str) -> &'a str {
        if self.declaration.database_pattern.is_some() { database } else { "" }
    }

    pub fn get_instance_mut(&mut self, database: &str) -> &mut LookupTableInstance {
        self.instances.entry(self.get_instance_key(database).to_owned()).or_default()
    }

    pub fn get_table(&self, database: &str) -> Option<&Arc<LookupTable>> {
        self.instances.get(self.get_instance_key(database))?.table.as_ref()
    }

    pub fn iter_subscriptions(&self) -> impl Iterator<Item = SubscriptionId> {
        self.instances.values().filter_map(|instance| instance.subscription)
    }

    /// Builds the lookup table for `table`, or records the error in the instance's `problem`.
    pub fn set_table(&mut self, table: &Table) -> Result<Arc<LookupTable>> {
        let outcome = LookupTable::new(&self.declaration, &self.coercions, table).map(Arc::new);
        let outcome = outcome.map_err(|error| anyhow!("{}: {error}", self.tables.location));
        let instance = self.get_instance_mut(&table.name.database);
        instance.table = outcome.as_ref().ok().cloned();
        instance.problem = outcome.as_ref().err().map(ToString::to_string);
        outcome
    }

    /// Creates an empty lookup table for `database` if it has none. Used until a message source sends the first row.
    pub fn assume_empty(&mut self, database: &str) {
        if self.get_table(database).is_none() && !self.is_derived() {
            let name = TableName::new(database, &self.tables.qualified_name.name);
            self.get_instance_mut(database).table =
                Some(Arc::new(LookupTable::empty(&self.declaration, &name)));
        }
    }

    /// Builds a binding for each of `lookups`.
    pub fn make_bindings(
        specs: &[Self],
        lookups: &[DeclaredLookup],
        is_ready: impl Fn(&LookupTableInstance) -> bool,
    ) -> Arc<[LookupBinding]> {
        let make_binding = |(declaration, _): &DeclaredLookup| {
            let mut tables = BTreeMap::<String, Vec<BoundTable>>::new();
            for spec in specs.iter().filter(|spec| spec.serves(declaration)) {
                for (key, instance) in &spec.instances {
                    // The table without coercions must be the first.
                    if let Some(table) = &instance.table
                        && (spec.coercions.is_empty() || tables.contains_key(key))
                    {
                        tables
                            .entry(key.clone())
                            .or_default()
                            .push(BoundTable { table: Arc::clone(table), is_ready: is_ready(instance) });
                    }
                }
            }
            LookupBinding { declaration: declaration.clone(), tables }
        };
        lookups.iter().map(make_binding).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lookup::fixtures::{declare_lookup, make_parent_table};
    use crate::record::{DataType, Value};

    fn collect_specs(declarations: &[LookupDeclaration]) -> Vec<LookupTableSpec> {
        LookupTableSpec::collect(add_locations(declarations).iter(), &DefaultDatabase::Any).unwrap()
    }

    fn add_locations(declarations: &[LookupDeclaration]) -> Vec<DeclaredLookup> {
        declarations.iter().map(|declaration| (declaration.clone(), SourceLocation::default())).collect()
    }

    #[test]
    fn lookups_by_the_same_columns_share_a_spec_with_the_union_of_their_columns() {
        let specs = collect_specs(&[
            declare_lookup(&["id"], Some(&["a", "b"])),
            declare_lookup(&["code"], Some(&["a"])),
            declare_lookup(&["id"], Some(&["b", "c"])),
            declare_lookup(&["code"], None),
        ]);
        let declarations: Vec<_> = specs.into_iter().map(|spec| spec.declaration).collect();
        assert!(
            declarations
                == [declare_lookup(&["id"], Some(&["a", "b", "c"])), declare_lookup(&["code"], None)]
        );
    }

    #[test]
    fn the_lookups_of_different_scopes_have_different_specs_and_keys() {
        let unqualified = declare_lookup(&["id"], None);
        let declarations = [
            LookupDeclaration { table: "shop.parent".to_owned(), ..unqualified.clone() },
            LookupDeclaration { database_pattern: Some("shop*".to_owned()), ..unqualified.clone() },
            unqualified,
        ];
        let specs = collect_specs(&declarations);
        let lookups = add_locations(&declarations);
        for (index, spec) in specs.iter().enumerate() {
            for other_index in 0..declarations.len() {
                assert_eq!(spec.is_used_by_any(&lookups[other_index..=other_index]), index == other_index);
                assert_eq!(spec.get_key() == specs[other_index].get_key(), index == other_index);
            }
        }
    }

    #[test]
    fn a_database_pattern_gives_each_database_its_own_table() {
        for database_pattern in [None, Some("shop*".to_owned())] {
            let is_shared = database_pattern.is_none();
            let mut spec =
                collect_specs(&[LookupDeclaration { database_pattern, ..declare_lookup(&["id"], None) }])
                    .remove(0);
            spec.assume_empty("shop1");
            assert!(spec.get_table("shop1").is_some());
            assert_eq!(spec.get_table("shop2").is_some(), is_shared);
        }
    }

    #[test]
    fn a_coerced_table_is_bound_only_after_its_uncoerced_table() {
        let declarations = [declare_lookup(&["code"], None)];
        let mut specs = collect_specs(&declarations);
        let lookup = CoercedLookup { id: declarations[0].get_id(), coercions: vec![Coercion::Double] };
        specs.push(LookupTableSpec::make_coerced(&specs, &lookup).unwrap());
        let count_bound_tables = |specs: &[LookupTableSpec]| {
            LookupTableSpec::make_bindings(specs, &add_locations(&declarations), |_| true)[0]
                .get_tables("shop")
                .len()
        };
        let table = make_parent_table(DataType::from_value(Value::Bytes(b"")));
        specs[1].set_table(&table).unwrap();
        assert_eq!(count_bound_tables(&specs), 0);
        specs[0].set_table(&table).unwrap();
        assert_eq!(count_bound_tables(&specs), 2);
    }
}
