//! Converts the syntax tree of a scalar expression to calls of the function registry.

use sqlparser::ast::{
    self, BinaryOperator, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, InTarget, Spanned,
    UnaryOperator,
};

use super::literal::{bind_introduced_literal, bind_literal, bind_number, bind_temporal_literal};
use super::{Expression, ExpressionKind, Session, make_comparison, make_stored_condition};
use crate::error::{QueryError, QueryResult};
use crate::functions::{bind_function, check_function_name, make_row_comparison, make_row_membership};

/// Binds the parts of an expression that refer to tables.
pub trait NameResolver {
    fn get_session(&self) -> &Session;

    /// Called first for every node. Returns `Some` for column references, subqueries, and aggregate and window calls.
    fn resolve(&mut self, node: &Expr) -> QueryResult<Option<Expression>>;

    /// Whether `expression` uses an aggregate or a window function of the current SELECT.
    fn is_aggregated(&self, _expression: &Expression) -> bool {
        false
    }
}

pub fn bind_expression(node: &Expr, resolver: &mut dyn NameResolver) -> QueryResult<Expression> {
    let result = match resolver.resolve(node) {
        Ok(Some(expression)) => Ok(expression),
        Ok(None) => bind_node(node, resolver),
        Err(error) => Err(error),
    };
    result.map_err(|error| if error.position.is_some() { error } else { error.with_span(node.span()) })
}

fn bind_node(node: &Expr, resolver: &mut dyn NameResolver) -> QueryResult<Expression> {
    match node {
        Expr::Nested(inner) | Expr::UnaryOp { op: UnaryOperator::Plus, expr: inner } => {
            bind_expression(inner, resolver)
        }
        Expr::Value(literal) => bind_literal(&literal.value, resolver.get_session()),
        Expr::TypedString(literal) => bind_temporal_literal(literal),
        Expr::Prefixed { prefix, value } => {
            bind_introduced_literal(&prefix.value, bind_expression(value, resolver)?, resolver.get_session())
        }
        Expr::BinaryOp { left, op, right } if is_comparison(op) => bind_comparison(op, left, right, resolver),
        Expr::In { expr, target: InTarget::List(items), negated, .. } if get_row_items(expr).len() > 1 => {
            let membership = bind_row_membership(expr, items, resolver)?;
            negate_if(*negated, membership, resolver.get_session())
        }
        _ => {
            let call = Box::new(describe_call(node, resolver.get_session())?);
            let mut arguments = bind_all(&call.operands, resolver)?;
            if call.name.starts_with("JSON_") {
                arguments = convert_conditions_beside_aggregates(arguments, resolver);
            }
            arguments.extend(call.parameters);
            let result = bind_function(&call.name, arguments, resolver.get_session())?;
            negate_if(call.is_negated, result, resolver.get_session())
        }
    }
}

/// If one of `arguments` uses an aggregate, MySQL stores the others with the group, and a stored condition is an integer.
/// It stores neither a constant nor an EXISTS.
fn convert_conditions_beside_aggregates(
    arguments: Vec<Expression>,
    resolver: &dyn NameResolver,
) -> Vec<Expression> {
    if !arguments.iter().any(|argument| resolver.is_aggregated(argument)) {
        return arguments;
    }
    let is_exists = |argument: &Expression| match &argument.kind {
        ExpressionKind::Call(call) if &*call.name == "NOT" => {
            matches!(call.arguments[0].kind, ExpressionKind::Subquery(_))
        }
        kind => matches!(kind, ExpressionKind::Subquery(_)),
    };
    let convert = |argument: Expression| {
        let is_stored =
            argument.get_constant().is_none() && !is_exists(&argument) && !resolver.is_aggregated(&argument);
        if is_stored { make_stored_condition(argument) } else { argument }
    };
    arguments.into_iter().map(convert).collect()
}

fn bind_all(nodes: &[&Expr], resolver: &mut dyn NameResolver) -> QueryResult<Vec<Expression>> {
    let mut expressions = Vec::with_capacity(nodes.len());
    for node in nodes {
        expressions.push(bind_expression(node, resolver)?);
    }
    Ok(expressions)
}

fn negate_if(is_negated: bool, condition: Expression, session: &Session) -> QueryResult<Expression> {
    if is_negated { bind_function("NOT", vec![condition], session) } else { Ok(condition) }
}

fn is_comparison(operator: &BinaryOperator) -> bool {
    use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq, NotEq, Spaceship};
    matches!(operator, Eq | NotEq | Lt | LtEq | Gt | GtEq | Spaceship)
}

/// Returns the items of a row such as `(a, b)`, or else `node` itself.
fn get_row_items(node: &Expr) -> Vec<&Expr> {
    match node {
        Expr::Tuple(items) => items.iter().collect(),
        Expr::Nested(inner) if let items @ [_, _, ..] = get_row_items(inner).as_slice() => items.to_vec(),
        _ => vec![node],
    }
}

fn bind_row(node: &Expr, width: usize, resolver: &mut dyn NameResolver) -> QueryResult<Vec<Expression>> {
    let items = get_row_items(node);
    if items.len() != width {
        return Err(QueryError::new(format!(
            "a row of {width} values is compared with one of {}",
            items.len()
        ))
        .with_fix("compare the values one by one")
        .with_span(node.span()));
    }
    bind_all(&items, resolver)
}

fn bind_comparison(
    operator: &BinaryOperator,
    left: &Expr,
    right: &Expr,
    resolver: &mut dyn NameResolver,
) -> QueryResult<Expression> {
    let mut left_row = bind_all(&get_row_items(left), resolver)?;
    let mut right_row = bind_row(right, left_row.len(), resolver)?;
    if left_row.len() == 1 {
        return make_comparison(operator, left_row.remove(0), right_row.remove(0), resolver.get_session());
    }
    make_row_comparison(operator, left_row, right_row, resolver.get_session())
}

fn bind_row_membership(
    row: &Expr,
    candidates: &[Expr],
    resolver: &mut dyn NameResolver,
) -> QueryResult<Expression> {
    let mut values = bind_all(&get_row_items(row), resolver)?;
    let width = values.len();
    for candidate in candidates {
        values.extend(bind_row(candidate, width, resolver)?);
    }
    make_row_membership(values, width, resolver.get_session())
}

/// A node as a call of a registered function.
struct CallDescription<'a> {
    name: String,
    operands: Vec<&'a Expr>,
    /// Constant arguments that follow the operands.
    parameters: Vec<Expression>,
    is_negated: bool,
}

fn describe_call<'a>(node: &'a Expr, session: &Session) -> QueryResult<CallDescription<'a>> {
    let describe = |name: &str, operands: Vec<&'a Expr>, is_negated: bool| CallDescription {
        name: name.to_owned(),
        operands,
        parameters: Vec::new(),
        is_negated,
    };
    let describe_with_name = |name: &str, operand: &'a Expr, parameter: &ast::ObjectName| {
        let parameter = parameter.0.iter().filter_map(|part| part.as_ident()).map(|part| &part.value);
        let parameters = parameter.map(|text| Expression::from_text(text, session)).collect();
        CallDescription { parameters, ..describe(name, vec![operand], false) }
    };
    Ok(match node {
        Expr::Function(function) => describe(&get_function_name(function)?, get_arguments(function)?, false),
        Expr::BinaryOp { left, op, right } => describe(&op.to_string(), vec![left, right], false),
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => describe("UNARY -", vec![expr], false),
        Expr::UnaryOp { op, expr } => describe(&op.to_string(), vec![expr], false),
        Expr::IsNull(operand) => describe("ISNULL", vec![operand], false),
        Expr::IsNotNull(operand) => describe("ISNULL", vec![operand], true),
        Expr::IsTrue(operand) => describe("IS TRUE", vec![operand], false),
        Expr::IsNotTrue(operand) => describe("IS TRUE", vec![operand], true),
        Expr::IsFalse(operand) => describe("IS FALSE", vec![operand], false),
        Expr::IsNotFalse(operand) => describe("IS FALSE", vec![operand], true),
        Expr::In { expr, target: InTarget::List(items), negated, .. } => {
            describe("IN", [expr.as_ref()].into_iter().chain(items).collect(), *negated)
        }
        Expr::Between { expr, negated, low, high } => describe("BETWEEN", vec![expr, low, high], *negated),
        Expr::Like { expr, pattern, escape_char, negated, .. } => describe(
            "LIKE",
            [expr, pattern].into_iter().chain(escape_char).map(Box::as_ref).collect(),
            *negated,
        ),
        Expr::RLike { expr, pattern, negated, .. } => describe("REGEXP_LIKE", vec![expr, pattern], *negated),
        Expr::MemberOf(membership) => {
            describe("MEMBER OF", vec![&membership.value, &membership.array], false)
        }
        Expr::Case { operand, conditions, else_result, .. } => {
            let branches = conditions.iter().flat_map(|branch| [&branch.condition, &branch.result]);
            let operands =
                operand.as_deref().into_iter().chain(branches).chain(else_result.as_deref()).collect();
            describe(if operand.is_some() { "SIMPLE CASE" } else { "SEARCHED CASE" }, operands, false)
        }
        Expr::Collate { expr, collation } => describe_with_name("WITH COLLATION", expr, collation),
        Expr::Convert { expr, charset: Some(charset), .. } => {
            describe_with_name("CONVERT USING", expr, charset)
        }
        Expr::Cast { expr, data_type: ast::DataType::Custom(type_name, parameters), .. } => {
            let name = format!("CAST AS {type_name}");
            check_function_name(&name)?;
            let parameters = parameters
                .iter()
                .map(|digits| bind_number(&digits.to_string()))
                .collect::<QueryResult<_>>()?;
            CallDescription { parameters, ..describe(&name, vec![expr], false) }
        }
        Expr::Tuple(_) => {
            return Err(QueryError::new("a row of values is allowed only in a comparison or with IN"));
        }
        _ => return Err(QueryError::new(format!("`{node}` is not allowed here"))),
    })
}

fn get_function_name(function: &ast::Function) -> QueryResult<String> {
    let name = match function.name.0.as_slice() {
        [part] if let Some(name) = part.as_ident() => name.value.to_ascii_uppercase(),
        _ => function.name.to_string(),
    };
    check_function_name(&name)?;
    Ok(name)
}

fn get_arguments(function: &ast::Function) -> QueryResult<Vec<&Expr>> {
    let make_error =
        || QueryError::new(format!("`{function}` has a clause or an argument that is not supported"));
    let FunctionArguments::List(list) = &function.args else { return Err(make_error()) };
    let has_clause = list.duplicate_treatment.is_some()
        || !list.clauses.is_empty()
        || !function.within_group.is_empty()
        || function.null_treatment.is_some()
        || function.over.is_some();
    if has_clause {
        return Err(make_error().with_fix("remove the clause; for RETURNING, write CAST around the call"));
    }
    let get_expression = |argument| match argument {
        &FunctionArg::Unnamed(FunctionArgExpr::Expr(ref expression)) => Ok(expression),
        _ => Err(make_error()),
    };
    list.args.iter().map(get_expression).collect()
}
