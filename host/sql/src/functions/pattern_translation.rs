//! Translates a regular expression from ICU's syntax, which MySQL uses, to that of the `regex` crate. It accepts only
//! the constructs that mean the same after the translation.

use std::iter::Peekable;
use std::str::Chars;

use crate::error::{QueryError, QueryResult};

/// The characters that end a line in ICU, as the content of a class.
const LINE_TERMINATORS: &str = r"\n\x0B\f\r\x{85}\x{2028}\x{2029}";

pub(super) fn is_line_terminator(character: char) -> bool {
    matches!(character, '\n'..='\r' | '\u{85}' | '\u{2028}' | '\u{2029}')
}

#[derive(Clone, Copy, Default)]
pub(super) struct TranslationOptions {
    pub dot_matches_line_terminators: bool,
    /// Whether `$` consumes a final line terminator. ICU matches before one, for which `regex` has no lookahead.
    pub end_consumes_line_terminator: bool,
}

pub(super) struct Translation {
    pub pattern: String,
    pub has_end_anchor: bool,
}

struct Translator<'a> {
    characters: Peekable<Chars<'a>>,
    options: TranslationOptions,
    translation: Translation,
}

fn make_refusal(construct: &str) -> QueryError {
    QueryError::new(format!("{construct} in a regular expression is not supported")).with_fix(
        "use literals, classes, groups, alternatives, anchors and quantifiers, or combine several conditions",
    )
}

pub(super) fn translate_pattern(pattern: &str, options: TranslationOptions) -> QueryResult<Translation> {
    if pattern.is_empty() {
        return Err(QueryError::new("the regular expression is empty"));
    }
    let translation = Translation { pattern: String::new(), has_end_anchor: false };
    let mut translator = Translator { characters: pattern.chars().peekable(), options, translation };
    while let Some(character) = translator.characters.next() {
        let translated = translator.translate_item(character)?;
        translator.translation.pattern.push_str(&translated);
    }
    Ok(translator.translation)
}

fn escape_literal(character: char) -> String {
    format!("\\x{{{:X}}}", u32::from(character))
}

impl Translator<'_> {
    fn consume(&mut self, expected: char) -> bool {
        self.characters.next_if_eq(&expected).is_some()
    }

    /// Reads up to `terminator`, and consumes it too.
    fn read_until(&mut self, terminator: char) -> QueryResult<String> {
        let content = std::iter::from_fn(|| self.characters.next_if(|next| *next != terminator)).collect();
        if self.consume(terminator) {
            Ok(content)
        } else {
            Err(make_refusal(&format!("a missing `{terminator}`")))
        }
    }

    fn translate_item(&mut self, character: char) -> QueryResult<String> {
        Ok(match character {
            '^' | '|' | ')' => character.to_string(),
            '$' => self.translate_end_anchor()?,
            '.' if self.options.dot_matches_line_terminators => r"(?:\r\n|(?s:.))".to_owned(),
            '.' => format!("[^{LINE_TERMINATORS}]"),
            '(' if !self.consume('?') => "(".to_owned(),
            '(' if self.consume(':') => "(?:".to_owned(),
            '(' => return Err(make_refusal("a lookaround, a named group or an inline flag")),
            '*' | '+' | '?' => self.finish_quantifier(character.to_string())?,
            '{' => {
                let bounds = self.read_until('}')?;
                if !bounds.bytes().all(|byte| byte.is_ascii_digit() || byte == b',') {
                    return Err(make_refusal("an unescaped `{`"));
                }
                self.finish_quantifier(format!("{{{bounds}}}"))?
            }
            '}' => return Err(make_refusal("an unescaped `}`")),
            '[' => self.translate_class()?,
            '\\' if let Some(anchor) = self.characters.next_if(|next| "bBAz".contains(*next)) => {
                format!("\\{anchor}")
            }
            '\\' => self.translate_escape()?,
            _ => escape_literal(character),
        })
    }

    fn translate_end_anchor(&mut self) -> QueryResult<String> {
        if !matches!(self.characters.peek(), None | Some(')' | '|')) {
            return Err(make_refusal("`$` before the end of an alternative"));
        }
        self.translation.has_end_anchor = true;
        Ok(match self.options.end_consumes_line_terminator {
            true => format!(r"(?:\r\n|[{LINE_TERMINATORS}])?\z"),
            false => r"\z".to_owned(),
        })
    }

    fn finish_quantifier(&mut self, mut quantifier: String) -> QueryResult<String> {
        if self.consume('?') {
            quantifier.push('?');
        }
        if matches!(self.characters.peek(), Some('*' | '+' | '?' | '{')) {
            return Err(make_refusal("a possessive or repeated quantifier"));
        }
        Ok(quantifier)
    }

    /// Translates the escape sequence after a backslash.
    fn translate_escape(&mut self) -> QueryResult<String> {
        let Some(character) = self.characters.next() else { return Err(make_refusal("a final backslash")) };
        let digits: String = match character {
            'd' | 'D' | 's' | 'S' | 'w' | 'W' | 'n' | 'r' | 't' | 'f' => return Ok(format!("\\{character}")),
            'p' | 'P' if self.consume('{') => {
                return Ok(format!("\\{character}{{{}}}", self.read_until('}')?));
            }
            'x' if self.consume('{') => self.read_until('}')?,
            'x' => self.characters.by_ref().take(2).collect(),
            'u' => self.characters.by_ref().take(4).collect(),
            _ if character.is_ascii_alphanumeric() => {
                return Err(make_refusal(&format!("the escape \\{character}")));
            }
            _ => return Ok(escape_literal(character)),
        };
        let escaped = u32::from_str_radix(&digits, 16).ok().and_then(char::from_u32);
        escaped.map(escape_literal).ok_or_else(|| make_refusal(&format!("the escape \\{character}{digits}")))
    }

    /// Translates the class after `[`.
    fn translate_class(&mut self) -> QueryResult<String> {
        if self.consume(':') {
            return self.translate_named_class();
        }
        let mut class = String::from(if self.consume('^') { "[^" } else { "[" });
        let content_start = class.len();
        loop {
            let is_first = class.len() == content_start;
            let item = match self.characters.next() {
                None => return Err(make_refusal("a missing `]`")),
                Some(']') if !is_first => return Ok(class + "]"),
                Some('[') if self.consume(':') => self.translate_named_class()?,
                Some('[') => return Err(make_refusal("an unescaped `[` in a class")),
                Some(operator @ ('&' | '-')) if self.consume(operator) => {
                    return Err(make_refusal("a set operation"));
                }
                Some('-') if !is_first && self.characters.peek() != Some(&']') => "-".to_owned(),
                Some('\\') => self.translate_escape()?,
                Some(character) => escape_literal(character),
            };
            if class.ends_with('-') && !item.starts_with("\\x") || item == "-" && !class.ends_with('}') {
                return Err(make_refusal("a range whose end is a class"));
            }
            class.push_str(&item);
        }
    }

    /// Translates `name:]`. ICU's classes cover all of Unicode.
    fn translate_named_class(&mut self) -> QueryResult<String> {
        let name = self.read_until(']')?;
        let content = match name.strip_suffix(':').unwrap_or_default() {
            "alpha" => r"\p{Alphabetic}",
            "alnum" => r"\p{Alphabetic}\d",
            "digit" => r"\d",
            "xdigit" => r"\d\p{Hex_Digit}",
            "lower" => r"\p{Lowercase}",
            "upper" => r"\p{Uppercase}",
            "space" => r"\s",
            "blank" => r"\t\p{Zs}",
            "punct" => r"\p{P}",
            "cntrl" => r"\p{Cc}",
            _ => return Err(make_refusal(&format!("the class [:{name}]"))),
        };
        Ok(format!("[{content}]"))
    }
}
