//! A join's settings, and their conversion to an execution plan.

use std::collections::BTreeMap;

use rowmill_common::{Conditions, to_constant};
use rowmill_sdk::{Context, Error, Field, Lookup, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use crate::{Ancestors, Join, OutputShape};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    table: String,
    /// A map of `lookup_column: record_field`.
    on: BTreeMap<String, Field>,
    #[serde(default, rename = "where")]
    conditions: Map<String, Json>,
    select: Option<Vec<String>>,
    #[serde(default, rename = "type")]
    join_type: JoinType,
    /// Joins applied to the matching rows: one join or a list.
    #[serde(default, rename = "join")]
    nested_joins: Json,
    /// A map of `parent_column: child_column`.
    ancestors: Option<BTreeMap<String, Field>>,
    root: Option<Conditions>,
    #[serde(default)]
    first: bool,
    object: Option<Field>,
    array: Option<Field>,
    concat: Option<Json>,
    #[serde(default)]
    each: bool,
    #[serde(default)]
    key: Vec<Field>,
}

#[derive(Deserialize, Default, PartialEq)]
#[serde(rename_all = "snake_case")]
enum JoinType {
    #[default]
    #[serde(alias = "LEFT")]
    Left,
    #[serde(alias = "INNER")]
    Inner,
}

/// Parses `column` or `column as field` into `(column, field)`.
fn parse_selection(text: &str) -> (Field, Field) {
    let (column, field) = text.split_once(" as ").or(text.split_once(" AS ")).unwrap_or((text, text));
    (Field::named(column.trim()), Field::named(field.trim()))
}

/// Returns the separator of each output. `concat` is one separator, or a map of `field: separator`.
fn get_separators(concat: &Json, outputs: &[(Field, Field)]) -> Result<Vec<String>> {
    let get_separator = |(_, field): &(Field, Field)| {
        let separator = concat.get(field.name()).unwrap_or(concat).as_str().map(str::to_owned);
        separator.with_context(|| format!("`concat` has no separator for `{field}`; set one, such as \",\""))
    };
    outputs.iter().map(get_separator).collect()
}

impl TryFrom<Settings> for Join {
    type Error = Error;

    fn try_from(settings: Settings) -> Result<Self> {
        let Settings {
            table,
            on,
            conditions,
            select,
            join_type,
            nested_joins,
            ancestors,
            root,
            first,
            object,
            array,
            concat,
            each,
            key,
        } = settings;
        ensure!(!on.is_empty(), "`on` is empty; set it to {{ lookup_column: record_field }}");
        ensure!(root.is_none() || ancestors.is_some(), "`root` requires `ancestors`");
        let nested_joins: Vec<Self> = match nested_joins {
            Json::Null => Vec::new(),
            Json::Array(_) => serde_json::from_value(nested_joins)?,
            nested_join => vec![serde_json::from_value(nested_join)?],
        };

        // Equality conditions become part of the lookup key. The others are evaluated on the matching rows.
        let (equality_conditions, residual_conditions): (Map<String, Json>, Map<String, Json>) = conditions
            .into_iter()
            .partition(|(_, value)| value.is_string() || value.is_number() || value.is_boolean());
        let residual_conditions: Conditions = serde_json::from_value(residual_conditions.into())?;

        let selects_all_columns = select.is_none() && (object.is_some() || array.is_some());
        let mut outputs: Vec<(Field, Field)> =
            select.iter().flatten().map(|text| parse_selection(text)).collect();
        let mut columns: Vec<Field> = outputs.iter().map(|&(column, _)| column).collect();
        let mut added_fields: Vec<Field> = Vec::new();
        for nested_join in &nested_joins {
            columns.extend(nested_join.fields.iter().filter(|field| !added_fields.contains(field)));
            added_fields.extend(nested_join.get_added_fields());
        }
        outputs.extend(added_fields.iter().map(|&field| (field, field)));
        columns.extend(residual_conditions.get_fields().chain(root.iter().flat_map(Conditions::get_fields)));
        columns.extend(ancestors.iter().flatten().flat_map(|(parent, &child)| [Field::named(parent), child]));
        let columns: Vec<Field> = columns
            .iter()
            .enumerate()
            .filter(|(index, column)| !columns[..*index].contains(column))
            .map(|(_, &column)| column)
            .collect();
        let prepare_lookup = |on: &BTreeMap<String, Field>| {
            let by: Vec<Field> =
                on.keys().chain(equality_conditions.keys()).map(|column| Field::named(column)).collect();
            Lookup::new(&table, &by, (!selects_all_columns).then_some(&columns))
        };

        let shape = match (object, array, concat, each) {
            (None, None, None, false) => OutputShape::Fields,
            (Some(field), None, None, false) => OutputShape::Object(field),
            (None, Some(field), None, false) => OutputShape::Array(field),
            (None, None, Some(concat), false) => OutputShape::Concat(get_separators(&concat, &outputs)?),
            (None, None, None, true) => OutputShape::Each,
            _ => bail!("set only one of `object`, `array`, `concat` and `each`"),
        };
        ensure!(
            selects_all_columns || !outputs.is_empty() || join_type == JoinType::Inner,
            "set `select` to the columns of `{table}` to add to the record, or set `array` or `object`"
        );
        let is_identity_projection = columns.len() + added_fields.len() == outputs.len()
            && outputs.iter().all(|(from, to)| from == to);
        // A joined column that equals one of the record's fields is a copy of it.
        let to_path = |name: &str| {
            Field::named(
                &object.or(array).map_or_else(|| name.to_owned(), |parent| format!("{parent}.{name}")),
            )
        };
        let get_paths = |column: &str| {
            let selected_names =
                outputs.iter().filter(|(from, _)| from.name() == column).map(|(_, to)| to.name());
            selected_names
                .chain(selects_all_columns.then(|| column.to_owned()))
                .map(|name| to_path(&name))
                .collect::<Vec<Field>>()
        };
        let mut copied_fields = Vec::new();
        for (column, &field) in &on {
            copied_fields.extend(get_paths(column).into_iter().map(|path| (field, path)));
        }
        // A column that is selected twice, or that a nested join duplicates, is also a copy.
        for (column, field) in &outputs {
            let path = to_path(&field.name());
            copied_fields.extend(
                get_paths(&column.name())
                    .into_iter()
                    .filter(|other| *other != path)
                    .map(|other| (path, other)),
            );
        }
        for (column, copy) in nested_joins.iter().flat_map(|nested_join| &nested_join.copied_fields) {
            copied_fields
                .extend(get_paths(&column.name()).into_iter().map(|path| (path, to_path(&copy.name()))));
        }
        Ok(Self {
            copied_fields,
            lookup: prepare_lookup(&on),
            ancestors: ancestors.map(|parent_key| Ancestors {
                lookup: prepare_lookup(&parent_key),
                id_columns: parent_key.keys().map(|column| Field::named(column)).collect(),
                parent_columns: parent_key.into_values().collect(),
                root,
            }),
            fields: on.into_values().collect(),
            constants: equality_conditions.values().map(to_constant).collect::<Result<_>>()?,
            // An inner join that adds nothing only checks whether a row exists.
            is_first_only: first || (outputs.is_empty() && matches!(shape, OutputShape::Fields)),
            is_inner: join_type == JoinType::Inner,
            needs_projection: !selects_all_columns && !is_identity_projection,
            table,
            residual_conditions,
            nested_joins,
            outputs,
            shape,
            key,
        })
    }
}
