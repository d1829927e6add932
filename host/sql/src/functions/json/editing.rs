//! The functions that modify a document at paths.

use std::sync::Arc;

use anyhow::{bail, ensure};

use super::constructors::to_checked_datum;
use super::conversion::{Conversion, get_document, make_document};
use super::path::{JsonPath, Leg, find_value_mut};
use super::path_parser::{PathArgument, Wildcards};
use crate::error::{EvaluationResult, QueryError, QueryResult};
use crate::expression::Expression;
use crate::functions::{Function, FunctionCall};
use crate::value::{Datum, Json, JsonShape};

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["JSON_SET"], 3..=usize::MAX, |call| bind_edit(call, Edit::Set)),
    Function::new(&["JSON_INSERT"], 3..=usize::MAX, |call| bind_edit(call, Edit::Insert)),
    Function::new(&["JSON_REPLACE"], 3..=usize::MAX, |call| bind_edit(call, Edit::Replace)),
    Function::new(&["JSON_ARRAY_APPEND"], 3..=usize::MAX, |call| bind_edit(call, Edit::ArrayAppend)),
    Function::new(&["JSON_ARRAY_INSERT"], 3..=usize::MAX, |call| bind_edit(call, Edit::ArrayInsert)),
    Function::new(&["JSON_REMOVE"], 2..=usize::MAX, bind_remove),
];

#[derive(Clone, Copy, PartialEq)]
enum Edit {
    Set,
    Insert,
    Replace,
    ArrayAppend,
    ArrayInsert,
}

fn bind_edit(mut call: FunctionCall<'_>, edit: Edit) -> QueryResult<Expression> {
    if call.arguments.len().is_multiple_of(2) {
        return Err(QueryError::new(format!("{} has a path without a value", call.name))
            .with_fix(format!("pass a value after each path: {}(document, '$.name', name)", call.name)));
    }
    let document = make_document(call.take_argument(), call.name)?;
    let mut shape = JsonShape::from_type(&document.sql_type);
    let mut paths = Vec::new();
    let mut conversions = Vec::new();
    for [path, value] in call.arguments.as_chunks().0 {
        let path = PathArgument::new(path, Wildcards::Forbidden)?;
        let conversion = Conversion::for_expression(value)?;
        shape = get_edited_shape(shape, edit, path.constant.as_ref(), conversion.get_shape(&value.sql_type));
        paths.push(path);
        conversions.push(conversion);
    }
    call.arguments.insert(0, document);
    let name = format!("{} {conversions:?}", call.name);
    Ok(Expression::from_call(&name, call.arguments, shape.into_type(), move |arguments, environment| {
        // Owning the only reference lets the edits modify the document in place.
        let mut document = match arguments[0].evaluate(environment)? {
            Datum::Null => return Ok(Datum::Null),
            Datum::Json(document) => document,
            other => get_document(&other)?.clone(),
        };
        for (index, [path_argument, value]) in arguments[1..].as_chunks().0.iter().enumerate() {
            let path_value = path_argument.evaluate(environment)?;
            if path_value.is_null() {
                return Ok(Datum::Null);
            }
            let path = paths[index].get_path(&path_value)?;
            let value = conversions[index].evaluate(value, environment)?;
            let can_deepen = value.is_container() || !matches!(path.legs[..], [Leg::Member(_)]);
            apply_edit(&mut document, edit, &path, value)?;
            if can_deepen {
                document.check_limits()?;
            }
        }
        to_checked_datum(document)
    }))
}

/// Returns the shape after one edit. It is known only if the edit sets a top-level member of a known object.
fn get_edited_shape(
    shape: JsonShape,
    edit: Edit,
    path: Option<&JsonPath>,
    value_shape: JsonShape,
) -> JsonShape {
    let (JsonShape::Object(mut members), Some([Leg::Member(key)])) = (shape, path.map(|path| &path.legs[..]))
    else {
        return JsonShape::Unknown;
    };
    match (edit, Json::search_members(&members, key)) {
        (Edit::Set | Edit::Replace, Ok(index)) => members[index].1 = value_shape,
        (Edit::Insert, Ok(index)) => members[index].1 = members[index].1.unify(&value_shape),
        (Edit::Set | Edit::Insert, Err(index)) => members.insert(index, (key.to_string(), value_shape)),
        (Edit::ArrayAppend, Ok(index)) => members[index].1 = JsonShape::Unknown,
        _ => {}
    }
    JsonShape::Object(members)
}

fn apply_edit(document: &mut Json, edit: Edit, path: &JsonPath, value: Json) -> EvaluationResult<()> {
    if edit == Edit::ArrayInsert {
        let Some((Leg::Element(index), parent_legs)) = path.legs.split_last() else {
            bail!("the path of JSON_ARRAY_INSERT must end with an array index, as in $.tags[0]");
        };
        let parent_exists = JsonPath { legs: parent_legs.to_vec() }.find_exact_value(document).is_some();
        if parent_exists && let Some(Json::Array(elements)) = find_value_mut(parent_legs, document) {
            let (Ok(index) | Err(index)) = index.resolve(elements.len());
            Arc::make_mut(elements).insert(index, value);
        }
        return Ok(());
    }
    match (edit, find_value_mut(&path.legs, document)) {
        (Edit::Set | Edit::Replace, Some(target)) => *target = value,
        (Edit::ArrayAppend, Some(target)) => insert_element(target, target.as_elements().len(), value),
        (Edit::Set | Edit::Insert, None) => add_missing_value(document, path, value),
        _ => {}
    }
    Ok(())
}

/// Adds `value` at `path`, which selects nothing, if the path's parent exists.
fn add_missing_value(document: &mut Json, path: &JsonPath, value: Json) {
    let Some((last_leg, parent_legs)) = path.legs.split_last() else { return };
    match (last_leg, find_value_mut(parent_legs, document)) {
        (Leg::Member(key), Some(Json::Object(members))) => {
            if let Err(index) = Json::search_members(members, key) {
                Arc::make_mut(members).insert(index, (key.clone(), value));
            }
        }
        (Leg::Element(index), Some(parent)) => {
            if let Err(index) = index.resolve(parent.as_elements().len()) {
                insert_element(parent, index, value);
            }
        }
        _ => {}
    }
}

/// Inserts `value` into `target`, which is first wrapped in an array unless it is one.
fn insert_element(target: &mut Json, index: usize, value: Json) {
    let mut elements = match std::mem::replace(target, Json::Null) {
        Json::Array(elements) => Arc::unwrap_or_clone(elements),
        other => vec![other],
    };
    elements.insert(index, value);
    *target = Json::from_elements(elements);
}

fn bind_remove(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    let document = make_document(call.take_argument(), call.name)?;
    let paths = PathArgument::from_arguments(&call.arguments, Wildcards::Forbidden)?;
    let sql_type = JsonShape::from_type(&document.sql_type).into_type();
    call.arguments.insert(0, document);
    Ok(Expression::from_strict_call(call.name, call.arguments, sql_type, move |values| {
        let mut document = get_document(&values[0])?.clone();
        for (path, value) in paths.iter().zip(&values[1..]) {
            remove_value(&mut document, &*path.get_path(value)?)?;
        }
        Ok(Datum::Json(document))
    }))
}

fn remove_value(document: &mut Json, path: &JsonPath) -> EvaluationResult<()> {
    ensure!(!path.legs.is_empty(), "JSON_REMOVE cannot remove the path $, which is the whole document");
    let legs = path.resolve_legs(document).unwrap_or_default();
    let Some((last_leg, parent_legs)) = legs.split_last() else { return Ok(()) };
    match (last_leg, find_value_mut(parent_legs, document)) {
        (Leg::Member(key), Some(Json::Object(members))) => {
            if let Ok(index) = Json::search_members(members, key) {
                Arc::make_mut(members).remove(index);
            }
        }
        (Leg::Element(index), Some(Json::Array(elements))) => {
            if let Ok(index) = index.resolve(elements.len()) {
                Arc::make_mut(elements).remove(index);
            }
        }
        _ => {}
    }
    Ok(())
}
