//! The functions that build or merge arrays and objects.

use std::sync::Arc;

use anyhow::ensure;
use compact_str::CompactString;

use super::conversion::{Conversion, get_document, make_document};
use crate::error::{EvaluationResult, QueryError, QueryResult};
use crate::expression::{Expression, make_characters};
use crate::functions::{DynamicBinding, Function, FunctionCall};
use crate::value::{Datum, Json, JsonShape};

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["JSON_ARRAY"], 0..=usize::MAX, bind_array).with_dynamic_binding(DynamicBinding::Direct),
    Function::new(&["JSON_OBJECT"], 0..=usize::MAX, bind_object).with_dynamic_binding(DynamicBinding::Direct),
    Function::new(&["JSON_MERGE_PRESERVE", "JSON_MERGE"], 2..=usize::MAX, bind_merge_preserve),
    Function::new(&["JSON_MERGE_PATCH"], 2..=usize::MAX, bind_merge_patch),
];

/// Returns `json` as a function's result, if it is within the limits.
pub fn to_checked_datum(json: Json) -> EvaluationResult<Datum> {
    json.check_limits()?;
    Ok(Datum::Json(json))
}

fn bind_array(call: FunctionCall<'_>) -> QueryResult<Expression> {
    let mut conversions = Vec::new();
    let mut element_shape = JsonShape::null();
    for argument in &call.arguments {
        let conversion = Conversion::for_expression(argument)?;
        element_shape = element_shape.unify(&conversion.get_shape(&argument.sql_type));
        conversions.push(conversion);
    }
    let sql_type = JsonShape::Array(Arc::new(element_shape)).into_type();
    let name = format!("JSON_ARRAY {conversions:?}");
    Ok(Expression::from_call(&name, call.arguments, sql_type, move |arguments, environment| {
        let mut elements = Vec::with_capacity(arguments.len());
        for (conversion, argument) in conversions.iter().zip(arguments) {
            elements.push(conversion.evaluate(argument, environment)?);
        }
        to_checked_datum(Json::from_elements(elements))
    }))
}

fn bind_object(mut call: FunctionCall<'_>) -> QueryResult<Expression> {
    if !call.arguments.len().is_multiple_of(2) {
        return Err(QueryError::new("JSON_OBJECT has an odd number of arguments")
            .with_fix("pass a value after each key: JSON_OBJECT('id', id, 'name', name)"));
    }
    let mut members = Vec::new();
    while let Some(key) = call.take_optional_argument() {
        if key.sql_type.is_binary() {
            return Err(QueryError::new("a key of JSON_OBJECT is a binary string")
                .with_fix("convert it with CAST(... AS CHAR)"));
        }
        members.push((make_characters(key, call.session)?, call.take_argument()));
    }
    let get_constant_key = |(key, _): &(Expression, Expression)| match key.get_constant() {
        Some(Datum::Text(text)) => Some(text.clone()),
        _ => None,
    };
    match members.iter().map(get_constant_key).collect::<Option<Vec<CompactString>>>() {
        Some(keys) => bind_constant_key_object(
            keys.into_iter().zip(members.into_iter().map(|(_, value)| value)).collect(),
        ),
        None => bind_computed_key_object(members),
    }
}

/// The keys are sorted here, so the call's arguments are only the values, in the order of their keys.
fn bind_constant_key_object(mut members: Vec<(CompactString, Expression)>) -> QueryResult<Expression> {
    Json::sort_members(&mut members);
    let mut conversions = Vec::new();
    let mut shapes = Vec::new();
    let mut values = Vec::new();
    for (key, value) in members {
        let conversion = Conversion::for_expression(&value)?;
        shapes.push((key.to_string(), conversion.get_shape(&value.sql_type)));
        conversions.push((key, conversion));
        values.push(value);
    }
    let can_nest = values.iter().any(|value| value.sql_type.is_json() || value.sql_type.is_dynamic);
    let name = format!("JSON_OBJECT {conversions:?}");
    let sql_type = JsonShape::Object(shapes).into_type();
    Ok(Expression::from_call(&name, values, sql_type, move |arguments, environment| {
        let mut members = Vec::with_capacity(arguments.len());
        for ((key, conversion), argument) in conversions.iter().zip(arguments) {
            members.push((key.clone(), conversion.evaluate(argument, environment)?));
        }
        let object = Json::Object(Arc::new(members));
        if can_nest { to_checked_datum(object) } else { Ok(Datum::Json(object)) }
    }))
}

fn bind_computed_key_object(members: Vec<(Expression, Expression)>) -> QueryResult<Expression> {
    let conversions: Vec<Conversion> =
        members.iter().map(|(_, value)| Conversion::for_expression(value)).collect::<QueryResult<_>>()?;
    let arguments = members.into_iter().flat_map(<[Expression; 2]>::from).collect();
    let name = format!("JSON_OBJECT with computed keys {conversions:?}");
    Ok(Expression::from_eager_call(&name, arguments, JsonShape::Unknown.into_type(), move |values| {
        let mut members = Vec::with_capacity(conversions.len());
        for ([key, value], conversion) in values.as_chunks().0.iter().zip(&conversions) {
            ensure!(!key.is_null(), "a key of JSON_OBJECT is NULL");
            members.push((key.to_text().into(), conversion.convert(value.clone())?));
        }
        to_checked_datum(Json::from_members(members))
    }))
}

fn make_documents(call: FunctionCall<'_>) -> QueryResult<Vec<Expression>> {
    call.arguments.into_iter().map(|argument| make_document(argument, call.name)).collect()
}

fn bind_merge_preserve(call: FunctionCall<'_>) -> QueryResult<Expression> {
    let sql_type = JsonShape::Unknown.into_type();
    Ok(Expression::from_strict_call("JSON_MERGE_PRESERVE", make_documents(call)?, sql_type, |values| {
        let mut merged = get_document(&values[0])?.clone();
        for value in &values[1..] {
            merge_preserving(&mut merged, get_document(value)?);
            merged.check_limits()?;
        }
        Ok(Datum::Json(merged))
    }))
}

/// Merges two objects by key. Any other values are concatenated as arrays.
fn merge_preserving(target: &mut Json, addition: &Json) {
    let (Json::Object(members), Json::Object(added_members)) = (&mut *target, addition) else {
        *target = Json::from_elements([target.as_elements(), addition.as_elements()].concat());
        return;
    };
    let members = Arc::make_mut(members);
    for (key, value) in added_members.iter() {
        match Json::search_members(members, key) {
            Ok(index) => merge_preserving(&mut members[index].1, value),
            Err(index) => members.insert(index, (key.clone(), value.clone())),
        }
    }
}

fn bind_merge_patch(call: FunctionCall<'_>) -> QueryResult<Expression> {
    let sql_type = JsonShape::Unknown.into_type();
    Ok(Expression::from_eager_call("JSON_MERGE_PATCH", make_documents(call)?, sql_type, |values| {
        let mut merged = values[0].clone();
        for value in &values[1..] {
            // A patch that is not an object replaces the target, even a NULL one.
            match (&mut merged, value) {
                (Datum::Json(target), Datum::Json(patch)) => apply_patch(target, patch),
                (_, Datum::Json(Json::Object(_))) => {}
                _ => merged = value.clone(),
            }
        }
        Ok(merged)
    }))
}

/// Applies a merge patch, as RFC 7396 defines it.
fn apply_patch(target: &mut Json, patch: &Json) {
    let Json::Object(patch_members) = patch else {
        *target = patch.clone();
        return;
    };
    let mut members = match std::mem::replace(target, Json::Null) {
        Json::Object(members) => Arc::unwrap_or_clone(members),
        _ => Vec::new(),
    };
    for (key, value) in patch_members.iter() {
        let index = Json::search_members(&members, key).unwrap_or_else(|index| {
            members.insert(index, (key.clone(), Json::Null));
            index
        });
        if matches!(value, Json::Null) {
            members.remove(index);
        } else {
            apply_patch(&mut members[index].1, value);
        }
    }
    *target = Json::Object(Arc::new(members));
}
