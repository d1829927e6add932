//! Explains why a function is not available, and what to use instead.

use crate::error::QueryError;

const CLOCK_FUNCTIONS: &str = "NOW SYSDATE CURDATE CURTIME CURRENT_DATE CURRENT_TIME CURRENT_TIMESTAMP LOCALTIME \
    LOCALTIMESTAMP UTC_DATE UTC_TIME UTC_TIMESTAMP";
const RANDOM_FUNCTIONS: &str = "RAND UUID UUID_SHORT RANDOM_BYTES";
const SESSION_FUNCTIONS: &str = "CONNECTION_ID CURRENT_ROLE CURRENT_USER DATABASE FOUND_ROWS LAST_INSERT_ID ROW_COUNT \
    SCHEMA SESSION_USER SYSTEM_USER USER VERSION";
/// The least Jaro-Winkler similarity of a suggested name.
const MIN_SIMILARITY: f64 = 0.9;

pub(super) fn explain_unknown_function<'a>(
    name: &str,
    known_names: impl Iterator<Item = &'a str>,
) -> QueryError {
    let is_in = |names: &str| names.split(' ').any(|candidate| candidate == name);
    if is_in(CLOCK_FUNCTIONS) {
        return QueryError::new(format!("{name} is not supported: its value changes while no row does"))
            .with_fix("select the date column itself, and compare it with the current time when you query the target");
    }
    if is_in(RANDOM_FUNCTIONS) {
        return QueryError::new(format!(
            "{name} is not supported: it gives another value at each evaluation"
        ))
        .with_fix("derive the value from the row's key, as in MD5(id) or CRC32(id)");
    }
    if is_in(SESSION_FUNCTIONS) {
        return QueryError::new(format!("{name} is not supported: its value depends on the connection"))
            .with_fix("write the value as a literal");
    }
    if let Some(type_name) = name.strip_prefix("CAST AS ") {
        return QueryError::new(format!("a cast to {type_name} is not supported"))
            .with_fix("cast to SIGNED, UNSIGNED, DECIMAL, DOUBLE, FLOAT, CHAR, BINARY, DATE, DATETIME, TIME, YEAR or JSON");
    }
    let similarities = known_names.map(|known_name| (strsim::jaro_winkler(name, known_name), known_name));
    let suggestion = match similarities.max_by(|left, right| left.0.total_cmp(&right.0)) {
        Some((similarity, known_name)) if similarity >= MIN_SIMILARITY => {
            format!(" (did you mean {known_name}?)")
        }
        _ => String::new(),
    };
    QueryError::new(format!("the function {name} is not supported{suggestion}"))
        .with_fix("write a stored function's body as an expression, or compute the value in a transform after the query")
}
