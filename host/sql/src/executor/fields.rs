//! Reads the fields of a record as SQL values.

use std::mem::discriminant;

use anyhow::{Result, bail, ensure};
use rowmill_core::record::{DataType, Fields, Member, Value, unpack_values};

use crate::plan::{Field, FieldEncoding, TableAccess};
use crate::value::Datum;

/// Appends the value of each field of `table`.
#[inline]
pub fn read_fields(table: &TableAccess, fields: &Fields, values: &mut Vec<Datum>) -> Result<()> {
    for field in &table.fields {
        values.push(read_field(table, field, fields)?);
    }
    Ok(())
}

#[inline]
fn read_field(table: &TableAccess, field: &Field, fields: &Fields) -> Result<Datum> {
    let Some(member) =
        fields.get_member(&field.name).or_else(|| find_member_in_any_case(fields, &field.name))
    else {
        return match &field.encoding {
            FieldEncoding::Source { sql_type, is_required: false } if sql_type.is_dynamic => Ok(Datum::Null),
            FieldEncoding::Source { is_required: true, .. } => {
                bail!(
                    "a message of {} has no field {:?}; in a subquery, write each column with its table",
                    table.name,
                    field.name
                )
            }
            _ => bail!("{} has no column {:?}", table.name, field.name),
        };
    };
    match (&field.encoding, member.value()) {
        (FieldEncoding::Source { sql_type, .. }, value) => {
            ensure!(
                sql_type.is_dynamic || has_same_values(member.data_type, sql_type.data_type),
                "the column {:?} of {} does not have the type {}, for which the query is compiled",
                field.name,
                table.name,
                sql_type.describe()
            );
            ensure!(
                !(sql_type.is_text() && matches!(value, Value::Bytes(_))),
                "the column {:?} of {} holds bytes that are not text in its character set",
                field.name,
                table.name
            );
            Datum::from_value(value, sql_type)
        }
        (FieldEncoding::List(finish), Value::Bytes(packed)) => {
            finish(unpack_values(packed).map(Datum::unpack).collect())
        }
        (_, value) => Ok(Datum::unpack(value)),
    }
}

#[cold]
fn find_member_in_any_case<'a>(fields: &'a Fields, name: &str) -> Option<Member<'a>> {
    fields.iter().find(|member| member.name.eq_ignore_ascii_case(name))
}

/// Whether the values of both types have the same `Datum` variant. The types differ between DDL and the recompilation
/// that follows it, and among the tables of a pattern.
#[inline]
fn has_same_values(actual: DataType, expected: DataType) -> bool {
    match (actual, expected) {
        (DataType::Int { unsigned: actual, .. }, DataType::Int { unsigned: expected, .. }) => {
            actual == expected
        }
        _ => discriminant(&actual) == discriminant(&expected),
    }
}
