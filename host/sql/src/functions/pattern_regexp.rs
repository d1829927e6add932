//! REGEXP and the functions on regular expressions.

use anyhow::{Context, anyhow, bail, ensure};
use regex::{Captures, Regex, RegexBuilder};
use regex_syntax::hir::{Hir, HirKind};

use super::pattern_translation::{TranslationOptions, is_line_terminator, translate_pattern};
use super::string::{MAX_STRING_BYTES, split_after, to_count};
use super::{Function, FunctionCall};
use crate::error::{EvaluationResult, QueryError, QueryResult};
use crate::expression::{Expression, derive_comparison_type, make_integer, make_string};
use crate::value::{Datum, SqlType};

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["REGEXP_LIKE"], 2..=3, bind_like),
    Function::new(&["REGEXP_INSTR"], 2..=6, bind_position),
    Function::new(&["REGEXP_SUBSTR"], 2..=5, bind_substring),
    Function::new(&["REGEXP_REPLACE"], 3..=6, bind_replace),
];

#[derive(Clone, Copy)]
struct MatchOptions {
    ignores_case: bool,
    /// Whether the function uses the extent of a match, not only its existence.
    reports_positions: bool,
    translation: TranslationOptions,
}

struct Pattern {
    regex: Regex,
    /// Whether the pattern has a `$` that does not match before a final line terminator, as ICU's does.
    has_strict_end: bool,
    /// The pattern's text, if it ignores case.
    caseless_source: Option<String>,
}

impl Pattern {
    fn compile(source: &str, options: MatchOptions) -> QueryResult<Self> {
        let translation = translate_pattern(source, options.translation)?;
        if options.reports_positions
            && regex_syntax::parse(&translation.pattern).is_ok_and(|tree| has_empty_loop(&tree))
        {
            return Err(QueryError::new(format!(
                "the regular expression `{source}` repeats a group that can be empty"
            ))
            .with_fix("make the group match at least one character"));
        }
        let regex = RegexBuilder::new(&translation.pattern)
            .case_insensitive(options.ignores_case)
            .build()
            .map_err(|error| {
                let reason = error
                    .to_string()
                    .lines()
                    .last()
                    .unwrap_or_default()
                    .trim_start_matches("error: ")
                    .to_owned();
                QueryError::new(format!("the regular expression `{source}` is not valid: {reason}"))
            })?;
        Ok(Self {
            regex,
            has_strict_end: translation.has_end_anchor && !options.translation.end_consumes_line_terminator,
            caseless_source: options.ignores_case.then(|| source.to_owned()),
        })
    }

    /// Fails if ICU may match `text` differently.
    fn check_text(&self, text: &str) -> EvaluationResult<()> {
        ensure!(
            !(self.has_strict_end && text.ends_with(is_line_terminator)),
            "`$` in a regular expression is not supported for text that ends with a line break\n  fix: write \\\\z instead"
        );
        let Some(source) = &self.caseless_source else { return Ok(()) };
        ensure!(
            !has_spelled_out_letter(source, text) && !has_spelled_out_letter(text, source),
            "a regular expression that ignores case cannot match one letter with two, such as ß with ss\n  fix: use the match type 'c', as in REGEXP_LIKE(LOWER(text), pattern, 'c')"
        );
        Ok(())
    }

    /// Yields the matches from the byte offset `start`. Unlike `Regex::captures_iter`, ICU also finds an empty match
    /// at the end of another match.
    fn iter_matches<'a>(&'a self, text: &'a str, start: usize) -> impl Iterator<Item = Captures<'a>> {
        let mut offset = Some(start);
        std::iter::from_fn(move || {
            let captures = self.regex.captures_at(text, offset?)?;
            let found = captures.get_match();
            offset = match found.is_empty() {
                true => text[found.end()..].chars().next().map(|next| found.end() + next.len_utf8()),
                false => Some(found.end()),
            };
            Some(captures)
        })
    }
}

/// Whether `tree` repeats something that can match empty text. ICU ends such a loop after another iteration.
fn has_empty_loop(tree: &Hir) -> bool {
    let is_empty_loop = matches!(tree.kind(), HirKind::Repetition(repetition)
        if repetition.max != Some(1) && repetition.sub.properties().minimum_len() == Some(0));
    is_empty_loop || tree.kind().subs().iter().any(has_empty_loop)
}

/// Returns the byte offset of the character at `position`, which starts at 1.
fn find_offset(text: &str, position: &Datum) -> EvaluationResult<usize> {
    match to_count(position).checked_sub(1) {
        Some(skipped_count) if skipped_count <= text.chars().count() => {
            Ok(split_after(text, skipped_count).0.len())
        }
        _ => {
            bail!("the position `{}` is outside the text of a regular expression search", position.to_text())
        }
    }
}

/// Whether `text` spells out a letter of `other` whose upper case is several letters, as `ss` spells out `ß`.
fn has_spelled_out_letter(text: &str, other: &str) -> bool {
    if other.is_ascii() {
        return false;
    }
    let mut expansions = other.chars().map(char::to_uppercase).filter(|upper| upper.len() > 1);
    expansions.any(|upper| text.to_ascii_uppercase().contains(&upper.to_string()))
}

/// The arguments of a function on a regular expression.
struct Search {
    name: &'static str,
    /// The text, the pattern, any replacement, and the integer arguments with their defaults.
    arguments: Vec<Expression>,
    text_type: SqlType,
    options: MatchOptions,
}

impl Search {
    /// The call has `text_count` text arguments, then integers with `integer_defaults`, and then the match type.
    fn new(mut call: FunctionCall<'_>, text_count: usize, integer_defaults: &[i64]) -> QueryResult<Self> {
        let text_type =
            derive_comparison_type(call.arguments[..2].iter().map(|text| &text.sql_type), call.session)?;
        if text_type.is_binary() {
            return Err(QueryError::new("a regular expression cannot match a binary string")
                .with_fix("for a case-sensitive match, write REGEXP_LIKE(text, pattern, 'c')"));
        }
        let mut arguments = Vec::new();
        for _ in 0..text_count {
            arguments.push(make_string(call.take_argument(), &text_type, call.session)?);
        }
        for default in integer_defaults {
            let integer = call.take_optional_argument().unwrap_or(Expression::from_integer(*default));
            arguments.push(make_integer(integer, call.session)?);
        }
        let ignores_case = call.session.get_collation(&text_type)?.name.ends_with("_ci");
        let mut options = MatchOptions {
            ignores_case,
            reports_positions: true,
            translation: TranslationOptions::default(),
        };
        if let Some(match_type) = call.take_optional_argument() {
            apply_match_type(&match_type, &mut options)?;
            arguments.push(match_type);
        }
        Ok(Self { name: call.name, arguments, text_type, options })
    }

    /// Builds a strict call. `compute` receives the pattern, the text and the arguments after the pattern.
    fn into_call(
        self,
        sql_type: SqlType,
        compute: fn(&Pattern, &str, &[Datum]) -> EvaluationResult<Datum>,
    ) -> QueryResult<Expression> {
        let options = self.options;
        let constant_pattern = match self.arguments[1].get_constant() {
            Some(Datum::Text(source)) => Some(Pattern::compile(source, options)?),
            _ => None,
        };
        let name = format!("{} ignores_case={}", self.name, options.ignores_case);
        Ok(Expression::from_strict_call(&name, self.arguments, sql_type, move |values| {
            let pattern = match &constant_pattern {
                Some(pattern) => pattern,
                None => {
                    &Pattern::compile(&values[1].to_text(), options).map_err(|error| anyhow!("{error}"))?
                }
            };
            let text = values[0].to_text();
            pattern.check_text(&text)?;
            compute(pattern, &text, &values[2..])
        }))
    }
}

fn apply_match_type(match_type: &Expression, options: &mut MatchOptions) -> QueryResult<()> {
    let make_error =
        || QueryError::new("the match type of a regular expression is not a literal of the flags c, i and n");
    let Some(Datum::Text(flags)) = match_type.get_constant() else { return Err(make_error()) };
    for flag in flags.chars() {
        match flag {
            'c' | 'i' => options.ignores_case = flag == 'i',
            'n' => options.translation.dot_matches_line_terminators = true,
            _ => return Err(make_error()),
        }
    }
    Ok(())
}

/// Converts an occurrence, which starts at 1, to an index.
fn to_match_index(occurrence: &Datum) -> usize {
    to_count(occurrence).saturating_sub(1)
}

fn bind_like(call: FunctionCall<'_>) -> QueryResult<Expression> {
    let mut search = Search::new(call, 2, &[])?;
    search.options.reports_positions = false;
    search.options.translation.end_consumes_line_terminator = true;
    search
        .into_call(SqlType::boolean(), |pattern, text, _| Ok(Datum::from_bool(pattern.regex.is_match(text))))
}

fn bind_position(call: FunctionCall<'_>) -> QueryResult<Expression> {
    Search::new(call, 2, &[1, 1, 0])?.into_call(SqlType::integer(8), |pattern, text, values| {
        let returns_end = match values[2].to_integer() {
            option @ (0 | 1) => option == 1,
            option => bail!("the return option `{option}` of REGEXP_INSTR is not 0 or 1"),
        };
        // Unlike the other functions, REGEXP_INSTR does not see the text before the position.
        let (skipped, rest) = text.split_at(find_offset(text, &values[0])?);
        let Some(captures) = pattern.iter_matches(rest, 0).nth(to_match_index(&values[1])) else {
            return Ok(Datum::Int(0));
        };
        let offset = if returns_end { captures.get_match().end() } else { captures.get_match().start() };
        Ok(Datum::Int((text[..skipped.len() + offset].chars().count() + 1).try_into()?))
    })
}

fn bind_substring(call: FunctionCall<'_>) -> QueryResult<Expression> {
    let search = Search::new(call, 2, &[1, 1])?;
    let sql_type = search.text_type.with_length(search.arguments[0].get_text_length());
    search.into_call(sql_type, |pattern, text, values| {
        let found =
            pattern.iter_matches(text, find_offset(text, &values[0])?).nth(to_match_index(&values[1]));
        Ok(found.map_or(Datum::Null, |captures| Datum::from_text(&captures[0])))
    })
}

fn bind_replace(call: FunctionCall<'_>) -> QueryResult<Expression> {
    let search = Search::new(call, 3, &[1, 0])?;
    let sql_type = SqlType::long_text(&search.text_type);
    search.into_call(sql_type, |pattern, text, values| {
        let replacement = values[0].to_text();
        let match_count = if values[2].to_integer() == 0 { usize::MAX } else { 1 };
        let mut result = String::new();
        let mut copied_length = 0;
        let matches = pattern.iter_matches(text, find_offset(text, &values[1])?).filter(|_| !text.is_empty());
        for captures in matches.skip(to_match_index(&values[2])).take(match_count) {
            result.push_str(&text[copied_length..captures.get_match().start()]);
            expand_replacement(&replacement, &captures, &mut result)?;
            copied_length = captures.get_match().end();
        }
        result.push_str(&text[copied_length..]);
        Ok(Datum::from_text(result))
    })
}

/// Appends `replacement`, in which `$n` is a group and a backslash escapes a character.
fn expand_replacement(replacement: &str, captures: &Captures<'_>, out: &mut String) -> EvaluationResult<()> {
    let mut characters = replacement.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '\\' => match characters.next() {
                Some('u' | 'U') => bail!(
                    "\\u in the replacement of REGEXP_REPLACE is not supported\n  fix: write the character itself"
                ),
                escaped => out.extend(escaped),
            },
            '$' => {
                let mut group = None;
                while let Some(digit) = characters.peek().and_then(|next| next.to_digit(10))
                    && let longer_group = group.unwrap_or(0) * 10 + digit as usize
                    && longer_group < captures.len()
                {
                    group = Some(longer_group);
                    characters.next();
                }
                let group = group
                    .with_context(|| format!("a $ in the replacement `{replacement}` names no group"))?;
                out.push_str(captures.get(group).map_or("", |found| found.as_str()));
            }
            _ => out.push(character),
        }
        ensure!(
            out.len() <= MAX_STRING_BYTES,
            "the result of REGEXP_REPLACE has more than {MAX_STRING_BYTES} bytes"
        );
    }
    Ok(())
}
