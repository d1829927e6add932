//! The registry of scalar functions and operators.

mod arithmetic;
mod bits;
mod cast;
mod comparison;
mod control;
mod decimal_product;
mod hash;
pub mod json;
mod logic;
mod numeric;
mod numeric_rounding;
mod pattern_like;
mod pattern_regexp;
mod pattern_translation;
mod refusals;
#[cfg(test)]
pub(crate) mod sample_row;
mod spatial;
mod string;
mod string_case;
mod string_encoding;
mod string_search;
pub mod temporal;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

pub use arithmetic::make_division;
pub(crate) use comparison::{make_row_comparison, make_row_membership};
pub(crate) use control::{convert_branches, is_choice};
pub(crate) use logic::{make_negation, make_null_test};
use rowmill_core::record::DataType;

use crate::error::{QueryError, QueryResult};
use crate::expression::{ColumnId, Expression, Session, make_dynamic_call};
use crate::value::{Coercibility, SqlType};

const SCALAR_FUNCTIONS: &[&[Function]] = &[
    OPERATOR_ALIASES,
    arithmetic::FUNCTIONS,
    bits::FUNCTIONS,
    cast::FUNCTIONS,
    comparison::FUNCTIONS,
    control::FUNCTIONS,
    hash::FUNCTIONS,
    logic::FUNCTIONS,
    numeric::FUNCTIONS,
    numeric_rounding::FUNCTIONS,
    pattern_like::FUNCTIONS,
    pattern_regexp::FUNCTIONS,
    spatial::FUNCTIONS,
    string::FUNCTIONS,
    string_case::FUNCTIONS,
    string_encoding::FUNCTIONS,
    string_search::FUNCTIONS,
];

const OPERATOR_ALIASES: &[Function] = &[
    Function::new(&["->"], 2..=2, |call| bind_function("JSON_EXTRACT", call.arguments, call.session))
        .with_dynamic_binding(DynamicBinding::Direct),
    Function::new(&["->>"], 2..=2, |call| {
        bind_function(
            "JSON_UNQUOTE",
            vec![bind_function("JSON_EXTRACT", call.arguments, call.session)?],
            call.session,
        )
    })
    .with_dynamic_binding(DynamicBinding::Direct),
];

/// How a function is bound if an argument is dynamic.
#[derive(Clone, Copy, PartialEq)]
pub enum DynamicBinding {
    /// At run time, for the types of the values. The result is dynamic, unless it is a condition.
    ForEachType,
    /// Like `ForEachType`, but the call declares the result's type, as a cast does.
    DeclaredType,
    /// Once: `bind` handles dynamic arguments.
    Direct,
}

/// A scalar function or an operator.
pub struct Function {
    /// The name and its aliases, in upper case.
    names: &'static [&'static str],
    argument_counts: RangeInclusive<usize>,
    /// Resolves the call for its arguments' types.
    bind: fn(FunctionCall<'_>) -> QueryResult<Expression>,
    dynamic_binding: DynamicBinding,
}

impl Function {
    pub const fn new(
        names: &'static [&'static str],
        argument_counts: RangeInclusive<usize>,
        bind: fn(FunctionCall<'_>) -> QueryResult<Expression>,
    ) -> Self {
        Self { names, argument_counts, bind, dynamic_binding: DynamicBinding::ForEachType }
    }

    pub const fn with_dynamic_binding(mut self, dynamic_binding: DynamicBinding) -> Self {
        self.dynamic_binding = dynamic_binding;
        self
    }
}

/// A call whose arguments are bound, and whose argument count is valid.
pub struct FunctionCall<'a> {
    /// The alias that the query uses.
    pub name: &'static str,
    pub arguments: Vec<Expression>,
    pub session: &'a Session,
}

impl FunctionCall<'_> {
    /// Removes the first argument, which the function's `argument_counts` must require.
    pub fn take_argument(&mut self) -> Expression {
        self.arguments.remove(0)
    }

    pub fn take_optional_argument(&mut self) -> Option<Expression> {
        (!self.arguments.is_empty()).then(|| self.take_argument())
    }

    /// Removes all remaining arguments, and applies `convert` to each.
    pub fn convert_arguments(
        &mut self,
        convert: impl Fn(Expression, &Session) -> QueryResult<Expression>,
    ) -> QueryResult<Vec<Expression>> {
        self.arguments.drain(..).map(|argument| convert(argument, self.session)).collect()
    }
}

/// Builds a call of the function `name`, which is in upper case, and folds it if its arguments are constants.
pub fn bind_function(name: &str, arguments: Vec<Expression>, session: &Session) -> QueryResult<Expression> {
    let (name, function) = find_function(name)?;
    if !function.argument_counts.contains(&arguments.len()) {
        let expected = match function.argument_counts.clone().into_inner() {
            (minimum, usize::MAX) => format!("at least {minimum}"),
            (minimum, maximum) if minimum == maximum => minimum.to_string(),
            (minimum, maximum) => format!("{minimum} to {maximum}"),
        };
        return Err(QueryError::new(format!(
            "{name} has {} arguments, and takes {expected}",
            arguments.len()
        )));
    }
    let bind = move |arguments, session: &Session| {
        let arguments = temporal::convert_arguments(name, arguments)?;
        (function.bind)(FunctionCall { name, arguments, session })
    };
    let has_dynamic_argument = arguments.iter().any(|argument| argument.sql_type.is_dynamic);
    if !has_dynamic_argument || function.dynamic_binding == DynamicBinding::Direct {
        return bind(arguments, session).map(Expression::fold);
    }
    // A trial with stand-ins for the dynamic arguments finds errors in the other arguments.
    let has_declared_type = function.dynamic_binding == DynamicBinding::DeclaredType;
    let stand_in_type = match has_declared_type {
        true => SqlType::text(u64::MAX, session.text_properties, Coercibility::Column),
        false => SqlType::new(DataType::Unknown),
    };
    let make_stand_in = |argument: &Expression| match argument.get_constant() {
        _ if argument.sql_type.is_dynamic => Expression::from_column(ColumnId(0), stand_in_type.clone()),
        Some(_) => argument.clone(),
        None => Expression::from_column(ColumnId(0), argument.sql_type.clone()),
    };
    let trial_type = bind(arguments.iter().map(make_stand_in).collect(), session)?.sql_type;
    let sql_type = if has_declared_type || trial_type.is_predicate { trial_type } else { SqlType::dynamic() };
    Ok(make_dynamic_call(name, arguments, sql_type, session, bind))
}

/// Fails, with an alternative, if there is no function `name`.
pub(crate) fn check_function_name(name: &str) -> QueryResult<()> {
    find_function(name).map(|_| ())
}

fn find_function(name: &str) -> QueryResult<(&'static str, &'static Function)> {
    static FUNCTIONS_BY_NAME: LazyLock<BTreeMap<&str, &Function>> = LazyLock::new(|| {
        let functions =
            [SCALAR_FUNCTIONS, temporal::FUNCTIONS, json::FUNCTIONS].into_iter().flatten().copied().flatten();
        functions.flat_map(|function| function.names.iter().map(move |name| (*name, function))).collect()
    });
    match FUNCTIONS_BY_NAME.get_key_value(name) {
        Some((name, function)) => Ok((name, function)),
        None => Err(refusals::explain_unknown_function(name, FUNCTIONS_BY_NAME.keys().copied())),
    }
}
