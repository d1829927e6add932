//! Generates a table's route as YAML, with its soft-delete column and joins from its foreign keys.

use std::fmt::Write as _;
use std::sync::Arc;

use anyhow::Result;
use rowmill_core::record::{Column, DataType, ForeignKey, Table};

use super::quote_yaml;

const DELETE_FLAG_COLUMNS: [&str; 9] = [
    "deleted",
    "isdeleted",
    "isdelete",
    "isdel",
    "delflag",
    "deleteflag",
    "deletedflag",
    "removed",
    "isremoved",
];
const DELETE_TIME_COLUMNS: [&str; 7] =
    ["deletedat", "deletedon", "deletetime", "deletedtime", "deletedate", "removedat", "discardedat"];

fn format_list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    format!("[{}]", names.into_iter().map(quote_yaml).collect::<Vec<String>>().join(", "))
}

/// Finds a soft-delete flag or timestamp column by its name and type.
fn find_soft_delete_column(table: &Table) -> Option<&Column> {
    table.columns.iter().find(|Column { name, data_type, .. }| {
        let name = name.to_lowercase().replace('_', "");
        let is_flag = data_type.is_number() || matches!(data_type, DataType::Text { characters: 1 });
        let is_time = data_type.is_number()
            || matches!(data_type, DataType::Date | DataType::DateTime { .. } | DataType::Timestamp { .. });
        (is_flag && DELETE_FLAG_COLUMNS.contains(&name.as_str()))
            || (is_time && DELETE_TIME_COLUMNS.contains(&name.as_str()))
    })
}

/// Formats the table's name. Omits the database, unless the name contains a dot and would be parsed as qualified.
fn format_table_name(table: &Table) -> String {
    quote_yaml(&if table.name.name.contains('.') { table.name.to_string() } else { table.name.name.clone() })
}

fn format_join_condition<'a>(pairs: impl Iterator<Item = (&'a String, &'a String)>) -> String {
    let pairs: Vec<String> = pairs
        .map(|(lookup_column, record_field)| {
            format!("{}: {}", quote_yaml(lookup_column), quote_yaml(record_field))
        })
        .collect();
    format!("{{ {} }}", pairs.join(", "))
}

/// Formats the settings that join `lookup_table`. `pairs` are (lookup column, record field).
fn format_join_settings<'a>(
    lookup_table: &Table,
    pairs: impl Iterator<Item = (&'a String, &'a String)>,
) -> String {
    let mut settings =
        format!("table: {}, on: {}", format_table_name(lookup_table), format_join_condition(pairs));
    if let Some(column) = find_soft_delete_column(lookup_table)
        && !matches!(column.data_type, DataType::Text { .. })
    {
        let live_values = if column.data_type.is_number() { "[0, null]" } else { "null" };
        settings += &format!(", where: {{ {}: {live_values} }}", quote_yaml(&column.name));
    }
    settings
}

fn get_column_names<'a>(table: &'a Table, foreign_key: &'a ForeignKey) -> impl Iterator<Item = &'a String> {
    foreign_key.column_indexes.iter().map(|&column| &table.columns[column].name)
}

/// Yields each foreign key with the settings that join its parent, and a field name for the parent row.
fn find_parent_joins<'a>(
    table: &'a Table,
    all_tables: &'a [Arc<Table>],
) -> impl Iterator<Item = (&'a ForeignKey, String, String)> {
    table.foreign_keys.iter().filter_map(move |foreign_key| {
        let parent =
            all_tables.iter().find(|parent| parent.name == foreign_key.parent && !parent.is_keyless())?;
        let column =
            get_column_names(table, foreign_key).next().filter(|_| foreign_key.column_indexes.len() == 1);
        let stem = column.and_then(|column| {
            ["_id", "Id", "ID", "_code"].iter().find_map(|suffix| column.strip_suffix(suffix))
        });
        let field = match (stem, column) {
            (Some(stem), _) if !stem.is_empty() => stem.to_owned(),
            (_, Some(column)) => format!("{column}_{}", parent.name.name),
            (_, None) => parent.name.name.clone(),
        };
        Some((
            foreign_key,
            format_join_settings(
                parent,
                foreign_key.parent_columns.iter().zip(get_column_names(table, foreign_key)),
            ),
            field,
        ))
    })
}

fn suggest_joins(table: &Table, all_tables: &[Arc<Table>]) -> Vec<String> {
    let mut joins = Vec::new();
    let mut used_names: Vec<String> = table.columns.iter().map(|column| column.name.to_lowercase()).collect();
    let mut reserve_field_name = |mut name: String| {
        while used_names.contains(&name.to_lowercase()) {
            name += "_joined";
        }
        used_names.push(name.to_lowercase());
        quote_yaml(&name)
    };
    for (foreign_key, settings, field) in find_parent_joins(table, all_tables) {
        joins.push(format!("{settings}, object: {}", reserve_field_name(field)));
        if foreign_key.parent == table.name {
            let pairs = format_join_condition(
                foreign_key.parent_columns.iter().zip(get_column_names(table, foreign_key)),
            );
            joins.push(format!(
                "{settings}, ancestors: {pairs}, array: {}",
                reserve_field_name("ancestors".to_owned())
            ));
        }
    }
    for child in all_tables.iter().filter(|child| !child.is_keyless()) {
        let get_referencing_keys =
            || child.foreign_keys.iter().filter(|foreign_key| foreign_key.parent == table.name);
        for foreign_key in get_referencing_keys() {
            let field = match get_column_names(child, foreign_key).next() {
                Some(column) if get_referencing_keys().count() > 1 => {
                    format!("{}_by_{column}", child.name.name)
                }
                _ if child.name == table.name => "children".to_owned(),
                _ => child.name.name.clone(),
            };
            // A junction table has two foreign keys, whose columns are all in its key.
            let is_junction_table = child.foreign_keys.len() == 2
                && child
                    .foreign_keys
                    .iter()
                    .flat_map(|foreign_key| &foreign_key.column_indexes)
                    .all(|column| child.key_column_indexes.contains(column));
            let nested_join = find_parent_joins(child, all_tables).find(|(other, _, field)| {
                is_junction_table
                    && !std::ptr::eq(*other, foreign_key)
                    && child.find_column_index(field).is_none()
            });
            let nested_join = nested_join
                .map(|(_, settings, field)| {
                    format!(", join: {{ {settings}, object: {} }}", quote_yaml(&field))
                })
                .unwrap_or_default();
            joins.push(format!(
                "{}{nested_join}, array: {}",
                format_join_settings(
                    child,
                    get_column_names(child, foreign_key).zip(&foreign_key.parent_columns)
                ),
                reserve_field_name(field)
            ));
        }
    }
    joins
}

pub fn generate_route(table: &Table, all_tables: &[Arc<Table>], sink: &str) -> Result<String> {
    let mut yaml = format!("\n  - table: {}\n    sink: {sink}\n", format_table_name(table));
    if table.is_keyless() && sink != "events" {
        let comment =
            "\n  # This table has no key. Add one, or list in `derive-key` the columns that identify a row.";
        writeln!(
            yaml,
            "    transforms:\n      - derive-key: {{ columns: {} }}",
            format_list(table.columns.iter().map(|column| column.name.as_str()))
        )?;
        return Ok(comment.to_owned() + &yaml.trim_end().replace("\n  ", "\n  # ") + "\n");
    }
    let is_valid_in_index_name = |character: char| character.is_alphanumeric() || "_-.".contains(character);
    let index_name = table
        .name
        .name
        .replace(|character| !is_valid_in_index_name(character), "_")
        .trim_start_matches(['_', '-', '.'])
        .to_owned();
    if sink == "search" && index_name != table.name.name {
        writeln!(
            yaml,
            "    target: {}  # the table name is not a valid index name",
            quote_yaml(if index_name.is_empty() { "table" } else { &index_name })
        )?;
    }
    yaml += "    transforms:\n";
    if let Some(column) = find_soft_delete_column(table) {
        writeln!(
            yaml,
            "      # A row that this column marks is treated as deleted.\n      - logical-delete: {{ column: {} }}",
            quote_yaml(&column.name)
        )?;
    }
    let joins = if table.is_keyless() { Vec::new() } else { suggest_joins(table, all_tables) };
    if !joins.is_empty() {
        yaml += "      # Joins from the foreign keys. Uncomment those that you need:\n";
        for settings in &joins {
            writeln!(yaml, "      # - join: {{ {settings} }}")?;
        }
    }
    let names = format_list(table.columns.iter().map(|column| column.name.as_str()));
    writeln!(
        yaml,
        "      # To leave out or rename some of {names}:\n      # - fields: {{ drop: [], rename: {{}} }}"
    )?;
    Ok(yaml)
}
