//! Detects route changes that would publish a field which the pipeline has masked or dropped so far.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::record::TableName;
use crate::settings::RouteSettings;
use crate::storage::{MetaKey, Transaction};
use crate::subscription::SubscriptionRegistry;
use crate::transform::{
    FULLY_VISIBLE, HiddenFields, QueryLineage, SourceField, TransformChain, may_be_same_table,
};

/// The fields that one version of a route masks or drops, and the columns that it looks up.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RoutePrivacy {
    route: String,
    tables: TableName,
    hidden: HiddenFields,
    /// The table and the selected columns of each lookup of a plugin. `None` selects all columns.
    lookups: Vec<(TableName, Option<Vec<String>>)>,
    query: Option<QueryLineage>,
    /// A feeder writes to no sink, so it neither hides nor exposes anything.
    is_feeder: bool,
}

/// Returns the key columns of the subscribed tables that `tables` may match.
fn find_key_names(subscriptions: &SubscriptionRegistry, tables: &TableName) -> Vec<String> {
    let matching =
        subscriptions.iter_all().filter(|subscription| may_be_same_table(tables, &subscription.table_name));
    matching.flat_map(|subscription| subscription.key_names.clone()).collect()
}

impl RoutePrivacy {
    pub fn new(settings: &RouteSettings, chain: &TransformChain) -> Self {
        let lookups = chain
            .get_plugin_lookups()
            .iter()
            .map(|(declaration, _)| (TableName::parse(&declaration.table), declaration.columns.clone()));
        Self {
            route: settings.name.clone(),
            tables: settings.tables.qualified_name.clone(),
            hidden: chain.get_privacy().hidden_fields.clone(),
            lookups: lookups.collect(),
            query: chain.get_privacy().query.clone(),
            is_feeder: settings.is_feeder(),
        }
    }

    /// Returns the tables whose columns the route selects.
    fn list_tables(&self) -> Vec<&TableName> {
        let fields = self.query.iter().flat_map(|query| &query.fields);
        let mut tables = Vec::from_iter(fields.flat_map(|field| &field.sources).map(|source| &source.table));
        tables.push(&self.tables);
        tables.sort();
        tables.dedup();
        tables
    }

    fn may_share_table(&self, other: &Self) -> bool {
        let is_same_query = self.route == other.route && (self.query.is_some() || other.query.is_some());
        let other_tables = other.list_tables();
        let is_shared = |table: &TableName| other_tables.iter().any(|other| may_be_same_table(table, other));
        !self.is_feeder
            && !other.is_feeder
            && (is_same_query || self.list_tables().into_iter().any(is_shared))
    }

    /// Returns the source fields that the route's query selects, or else those that the route hides.
    fn list_sources(&self) -> Vec<SourceField> {
        let to_source = |path: &String| SourceField { table: self.tables.clone(), path: path.clone() };
        match &self.query {
            Some(query) => query.list_sources(&self.hidden),
            None => self.hidden.iter_hidden_paths().map(to_source).collect(),
        }
    }

    /// Returns how many characters of `source` reach the sink, or `None` if the route does not select it.
    fn get_source_visibility(
        &self,
        source: &SourceField,
        subscriptions: &SubscriptionRegistry,
    ) -> Option<u32> {
        let own_visibility = match &self.query {
            Some(query) => query.get_source_visibility(&self.hidden, source),
            None => may_be_same_table(&self.tables, &source.table).then(|| {
                self.hidden.get_visibility(&source.path, &find_key_names(subscriptions, &source.table))
            }),
        };
        let column = source.path.split('.').next().unwrap_or_default();
        let is_looked_up = self.lookups.iter().any(|(table, columns)| {
            may_be_same_table(table, &source.table)
                && columns
                    .as_ref()
                    .is_none_or(|names| names.iter().any(|name| name.eq_ignore_ascii_case(column)))
        });
        own_visibility.max(
            is_looked_up.then(|| self.hidden.get_added_visibility(&source.path).unwrap_or(FULLY_VISIBLE)),
        )
    }

    /// Describes the source fields that `self` hides, and of which `new` shows more than `self` and `namesakes` do.
    fn find_exposed_sources(
        &self,
        new: &Self,
        namesakes: &[&Self],
        subscriptions: &SubscriptionRegistry,
    ) -> Vec<String> {
        let is_exposed = |source: &SourceField| {
            let get_visibility = |route: &Self| route.get_source_visibility(source, subscriptions);
            let new_visibility = get_visibility(new);
            get_visibility(self).is_some()
                && namesakes.iter().copied().chain([self]).all(|old| get_visibility(old) < new_visibility)
        };
        let exposed = self.list_sources().into_iter().chain(new.list_sources()).filter(is_exposed);
        exposed.map(|source| format!("`{}` of {}", source.path, source.table)).collect()
    }

    /// Describes the fields that a transform of `self` adds and hides, and that `new` adds or selects and shows.
    fn find_exposed_added_fields(&self, new: &Self) -> Vec<String> {
        let is_exposed = |path: &&str| {
            let selected =
                new.query.as_ref().and_then(|query| query.get_result_visibility(&new.hidden, path));
            self.hidden.get_added_visibility(path).is_some_and(|old_visibility| {
                Some(old_visibility) < new.hidden.get_added_visibility(path).max(selected)
            })
        };
        self.hidden.iter_added_paths().filter(is_exposed).map(|path| format!("`{path}`")).collect()
    }

    /// Describes the columns that `new` looks up, and that `self` hid or did not select.
    fn find_exposed_by_lookups(&self, new: &Self, key_names: &[String]) -> Vec<String> {
        let mut exposed = Vec::new();
        for (table, columns) in &new.lookups {
            let old_selections: Vec<&Option<Vec<String>>> = self
                .lookups
                .iter()
                .filter(|(old, _)| old.name == table.name)
                .map(|(_, columns)| columns)
                .collect();
            if old_selections.contains(&&None) {
                continue;
            }
            let is_own_table = WildMatch::new(&self.tables.name).matches(&table.name);
            match columns {
                None if (is_own_table && !self.hidden.is_empty())
                    || (!is_own_table && !old_selections.is_empty()) =>
                {
                    exposed.push(format!("all columns of {table}"))
                }
                Some(columns) if is_own_table => {
                    let was_selected = |column: &String| {
                        old_selections.iter().copied().flatten().any(|old| old.contains(column))
                    };
                    let hidden = columns.iter().filter(|column| {
                        self.hidden.has_hidden_value(column)
                            && !was_selected(column)
                            && (self.hidden.has_masked_value(column) || !key_names.contains(column))
                    });
                    exposed.extend(hidden.map(|column| format!("`{column}` of {table}")));
                }
                None | Some(_) => {}
            }
        }
        exposed
    }
}

/// The `RoutePrivacy` of each route's last run. A removed route's entry is kept until another route replaces it.
pub struct ConfirmedPrivacy(Vec<RoutePrivacy>);

impl ConfirmedPrivacy {
    pub fn load(transaction: &Transaction) -> Result<Self> {
        Ok(Self(transaction.load(MetaKey::ConfirmedPrivacy)?.unwrap_or_default()))
    }

    /// Returns the confirmed routes with the name of `route`, and the routes that were removed from `pipeline` and read
    /// a table that is new to `route`.
    fn find_predecessors(&self, route: &RoutePrivacy, pipeline: &[RoutePrivacy]) -> Vec<RoutePrivacy> {
        let related = self.0.iter().filter(|known| known.may_share_table(route));
        let namesakes = related.clone().filter(|known| known.route == route.route);
        let replaced = related.filter(|known| {
            pipeline.iter().all(|other| other.route != known.route)
                && namesakes.clone().all(|namesake| !namesake.may_share_table(known))
        });
        namesakes.clone().chain(replaced).cloned().collect()
    }

    fn find_exposed_values(
        &self,
        route: &RoutePrivacy,
        pipeline: &[RoutePrivacy],
        subscriptions: &SubscriptionRegistry,
    ) -> Vec<String> {
        let mut exposed = Vec::new();
        for known in self.find_predecessors(route, pipeline) {
            let own_subscriptions = subscriptions.iter_all().filter(|subscription| {
                !subscription.is_feeder() && subscription.get_route_name() == Some(&known.route)
            });
            let key_names: Vec<String> =
                own_subscriptions.flat_map(|subscription| subscription.key_names.clone()).collect();
            if known.query.is_none() && route.query.is_none() {
                exposed.extend(known.hidden.find_exposed_fields(&route.hidden, &key_names));
            } else {
                exposed.extend(known.find_exposed_added_fields(route));
            }
            exposed.extend(known.find_exposed_by_lookups(route, &key_names));
        }
        // A query may start to select a column of a table that it already reads, so every removed route is compared.
        let namesakes: Vec<&RoutePrivacy> =
            self.0.iter().filter(|known| known.route == route.route).collect();
        let removed = self.0.iter().filter(|known| pipeline.iter().all(|other| other.route != known.route));
        for known in removed.chain(namesakes.iter().copied()) {
            if (known.query.is_some() || route.query.is_some()) && known.may_share_table(route) {
                exposed.extend(known.find_exposed_sources(route, &namesakes, subscriptions));
            }
        }
        exposed.sort();
        exposed.dedup();
        exposed
    }

    /// Describes the fields that each route of `pipeline` would expose, and the fix.
    pub fn find_exposures(
        &self,
        pipeline: &[RoutePrivacy],
        subscriptions: &SubscriptionRegistry,
    ) -> Vec<Option<String>> {
        let describe_exposure = |route: &RoutePrivacy| {
            let exposed = self.find_exposed_values(route, pipeline, subscriptions);
            (!exposed.is_empty()).then(|| {
                format!(
                    "it would expose {}, which the pipeline has masked or dropped so far\n  \
                     fix: restore the transform; or, to publish that, run `rowmill resync --confirm` on the pipeline",
                    exposed.join(", ")
                )
            })
        };
        pipeline.iter().map(describe_exposure).collect()
    }

    /// Confirms each route `pipeline[index]` for which `is_accepted(index)` is true.
    pub fn accept(
        &mut self,
        transaction: &mut Transaction,
        pipeline: &[RoutePrivacy],
        is_accepted: impl Fn(usize) -> bool,
    ) {
        let mut accepted = Vec::new();
        let mut replaced = Vec::new();
        let mut still_needed = Vec::new();
        for (index, route) in pipeline.iter().enumerate().filter(|(_, route)| !route.is_feeder) {
            if is_accepted(index) {
                accepted.push(route.clone());
                replaced.extend(self.find_predecessors(route, pipeline));
            } else {
                still_needed.extend(self.find_predecessors(route, pipeline));
            }
        }
        self.0.retain(|known| !replaced.contains(known) || still_needed.contains(known));
        self.0.extend(accepted);
        transaction.save(MetaKey::ConfirmedPrivacy, &self.0);
    }
}
