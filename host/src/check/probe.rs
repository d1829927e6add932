//! Passes a synthetic row through a route's standard plugins, to find misspelled columns in their
//! settings, and the record that the sink will receive.

use rowmill_core::error::suggest_alternatives;
use rowmill_core::lookup::LookupTableSpec;
use rowmill_core::record::{Cause, DataType, DateTime, Record, Time, Value};
use rowmill_core::transform::TransformChain;

use super::{Report, RoutedTable, labels};
use crate::config::{self, Plugin};

const MAX_MISSING_FIELDS_PER_STAGE: usize = 50;

fn make_synthetic_value(data_type: DataType) -> Value<'static> {
    let datetime = DateTime { year: 2026, month: 1, day: 2, ..DateTime::default() };
    match data_type {
        DataType::Text { .. } | DataType::Enum { .. } => Value::Text("1"),
        DataType::Bytes { .. } => Value::Bytes(b"1"),
        DataType::Date => Value::Date(datetime),
        DataType::DateTime { .. } => Value::DateTime(datetime),
        DataType::Timestamp { .. } => Value::Timestamp(datetime),
        DataType::Time { .. } => Value::Time(Time { micros: 0, fraction_digits: 0 }),
        _ if data_type.is_number() => Value::Int(1),
        _ => Value::Null,
    }
}

/// Whether the plugin error `message` would occur for every row. A plugin returns only text, so this
/// matches the standard plugins' messages. Type errors count only if the record has no placeholder field.
fn is_row_independent_error(message: &str, has_placeholders: bool) -> bool {
    let is_type_error = message.starts_with("`convert` needs")
        || (message.contains(", and `") && message.ends_with("` is not"));
    message.contains("the record has a field `")
        || message.contains("` is part of the key; hash it")
        || (is_type_error && !has_placeholders)
}

fn parse_missing_field(message: &str) -> Option<&str> {
    let (_, remainder) = message.split_once("the record has no field `")?;
    let (name, _) = remainder.split_once("`; it has")?;
    Some(name)
}

/// Returns the transformed record, or `None` if that cannot be determined, as after a custom plugin.
pub fn probe_route(
    route: &config::Route,
    chain: &mut TransformChain,
    lookup_specs: &[LookupTableSpec],
    routed_table: &RoutedTable,
    report: &mut Report,
) -> Option<Record> {
    let RoutedTable { table, enum_columns, .. } = routed_table;
    if chain.has_lookups() && table.is_keyless() {
        report.add_error(route.tables.describe_missing_key(&table.name));
    }
    if let Err(error) = chain.get_privacy().check_key(&table.get_key_names()) {
        report.add_error(error.to_string());
    }
    chain.bind(&LookupTableSpec::make_bindings(lookup_specs, chain.get_lookups(), |_| false));
    let mut image = Vec::new();
    for column in &table.columns {
        make_synthetic_value(column.data_type).pack(&mut image);
    }
    let mut record = Record::default();
    record.load(table, Cause::Snapshot, &image);

    let query = route.get_compiled_query();
    record
        .fields
        .retain(|name| query.is_none_or(|query| query.hidden_columns.iter().all(|hidden| hidden != name)));

    let mut has_placeholders = false;
    for (stage_index, transform) in (usize::from(query.is_some())..).zip(&route.transforms) {
        let Plugin::Standard(plugin) = &transform.plugin else { return None };
        for warning in labels::find_unknown_labels(plugin, transform, enum_columns, &record) {
            report.add_warning(warning);
        }
        let field_names: Vec<String> = record.fields.names().map(str::to_owned).collect();
        for _ in 0..MAX_MISSING_FIELDS_PER_STAGE {
            let mut transformed = record.clone();
            let Err(error) = chain.apply_single_stage(stage_index, &mut transformed) else {
                record = transformed;
                break;
            };
            let message = error.to_string();
            if is_row_independent_error(&message, has_placeholders) {
                report.add_error(format!("{}: {plugin}: {message}", transform.location));
            }
            let name = parse_missing_field(&message)?;
            // If the record has the field, the error refers to a joined row.
            if record.fields.contains(name) {
                return None;
            }
            let hint = suggest_alternatives(name, field_names.iter().map(String::as_str));
            report.add_error(format!(
                "{}: {plugin}: a record of {} has no field `{name}` here{hint}",
                transform.location, table.name
            ));
            // A placeholder lets the next attempt find the next missing field.
            record.fields.set(name, Value::Int(1));
            has_placeholders = true;
        }
    }
    if has_placeholders { None } else { Some(record) }
}
