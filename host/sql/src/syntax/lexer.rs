//! Splits text into sqlparser's tokens by MySQL's lexical rules. Whitespace and comments yield no tokens.

use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Word};

use crate::error::{QueryError, QueryResult};

/// Keywords of other dialects that sqlparser reserves, and that are plain names in MySQL.
const UNRESERVED_WORDS: &str = "ANTI APPLY ARRAY ASOF AT BEFORE CHANGES CLUSTER CONNECT CONNECT_BY_ROOT DISTRIBUTE END \
    EXCLUDE FINAL FORMAT GLOBAL MATCH_RECOGNIZE MINUS OPEN OPENJSON OUTPUT PIVOT PREWHERE QUALIFY SAMPLE SEMI SETTINGS \
    SORT START TABLESAMPLE TOP UNNEST UNPIVOT VALUE VIEW XMLTABLE";

/// A longer symbol precedes its prefixes.
const SYMBOLS: [(&str, Token); 33] = [
    ("<=>", Token::Spaceship),
    ("->>", Token::LongArrow),
    ("->", Token::Arrow),
    ("<=", Token::LtEq),
    (">=", Token::GtEq),
    ("<>", Token::Neq),
    ("!=", Token::Neq),
    ("<<", Token::ShiftLeft),
    (">>", Token::ShiftRight),
    ("&&", Token::Overlap),
    ("||", Token::StringConcat),
    ("=", Token::Eq),
    ("<", Token::Lt),
    (">", Token::Gt),
    ("+", Token::Plus),
    ("-", Token::Minus),
    ("*", Token::Mul),
    ("/", Token::Div),
    ("%", Token::Mod),
    ("&", Token::Ampersand),
    ("|", Token::Pipe),
    ("^", Token::Caret),
    ("~", Token::Tilde),
    ("!", Token::ExclamationMark),
    ("(", Token::LParen),
    (")", Token::RParen),
    (",", Token::Comma),
    (".", Token::Period),
    (";", Token::SemiColon),
    (":", Token::Colon),
    ("@", Token::AtSign),
    ("?", Token::Question),
    ("{", Token::LBrace),
];

pub(super) fn tokenize(text: &str) -> QueryResult<Vec<TokenWithSpan>> {
    let remaining = text.strip_prefix('\u{FEFF}').unwrap_or(text);
    let mut lexer = Lexer { remaining, location: Location::new(1, 1), tokens: Vec::new() };
    while !lexer.remaining.is_empty() {
        let start = lexer.location;
        let token = lexer.read_token().map_err(|error| error.with_span(Span::new(start, start)))?;
        if let Some(token) = token {
            lexer.tokens.push(TokenWithSpan::new(token, Span::new(start, lexer.location)));
        }
    }
    Ok(lexer.tokens)
}

struct Lexer<'a> {
    remaining: &'a str,
    location: Location,
    tokens: Vec<TokenWithSpan>,
}

impl<'a> Lexer<'a> {
    fn consume(&mut self, byte_count: usize) -> &'a str {
        let (consumed, remaining) = self.remaining.split_at(byte_count);
        self.remaining = remaining;
        for character in consumed.chars() {
            self.location = match character {
                '\n' => Location::new(self.location.line + 1, 1),
                _ => Location::new(self.location.line, self.location.column + 1),
            };
        }
        consumed
    }

    fn consume_character(&mut self) -> Option<char> {
        let character = self.remaining.chars().next()?;
        self.consume(character.len_utf8());
        Some(character)
    }

    /// Returns `None` for whitespace or a comment.
    fn read_token(&mut self) -> QueryResult<Option<Token>> {
        if self.skip_whitespace_or_comment()? {
            return Ok(None);
        }
        let token = match self.remaining.as_bytes() {
            [b'\'' | b'"', ..] => Token::SingleQuotedString(self.read_quoted()?),
            [b'!', b'!', ..] => {
                return Err(QueryError::new("`!!` is not supported: MySQL reads it as one `!`")
                    .with_fix("write `value <> 0`, or NOT"));
            }
            [b'`', ..] => Token::make_word(&self.read_quoted()?, Some('`')),
            [b'n' | b'N', b'\'', ..] => {
                self.consume(1);
                Token::make_word("_utf8mb3", None)
            }
            [b'x' | b'X' | b'b' | b'B', b'\'', ..] => {
                let prefix = self.consume(1).to_ascii_lowercase();
                let digits = self.read_quoted()?;
                make_binary_literal(&prefix, &digits)
                    .filter(|_| prefix == "b" || digits.len().is_multiple_of(2))
                    .ok_or_else(|| {
                        QueryError::new(format!("syntax error: {prefix}'{digits}' is not a valid literal"))
                    })?
            }
            _ => self.read_unquoted()?,
        };
        Ok(Some(token))
    }

    fn skip_whitespace_or_comment(&mut self) -> QueryResult<bool> {
        let length = match self.remaining.as_bytes() {
            [b' ' | b'\t'..=b'\r', ..] => 1,
            [b'#', ..] | [b'-', b'-'] | [b'-', b'-', ..=b' ', ..] => {
                self.remaining.find('\n').unwrap_or(self.remaining.len())
            }
            [b'/', b'*', b'!', ..] | [b'/', b'*', b'M', b'!', ..] => {
                return Err(QueryError::new("a version comment (`/*! ... */`) is not supported")
                    .with_fix("remove it, or write its content without the comment"));
            }
            [b'/', b'*', ..] => match self.remaining[2..].find("*/") {
                Some(content_length) => content_length + "/**/".len(),
                None => return Err(QueryError::new("syntax error: the comment has no closing `*/`")),
            },
            _ => return Ok(false),
        };
        self.consume(length);
        Ok(true)
    }

    fn read_quoted(&mut self) -> QueryResult<String> {
        let quote = self.consume_character().unwrap_or_default();
        let mut content = String::new();
        while let Some(character) = self.consume_character() {
            if character == quote {
                if !self.remaining.starts_with(quote) {
                    return Ok(content);
                }
                content.push_str(self.consume(1));
            } else if character == '\\' && quote != '`' {
                match self.consume_character() {
                    Some('0') => content.push('\0'),
                    Some('b') => content.push('\u{8}'),
                    Some('n') => content.push('\n'),
                    Some('r') => content.push('\r'),
                    Some('t') => content.push('\t'),
                    Some('Z') => content.push('\u{1A}'),
                    Some(wildcard @ ('%' | '_')) => content.extend(['\\', wildcard]),
                    other => content.extend(other),
                }
            } else {
                content.push(character);
            }
        }
        Err(QueryError::new(format!("syntax error: the quote {quote} is not closed")))
    }

    /// Whether the previous token ends at the current location and satisfies `predicate`.
    fn is_adjacent_to(&self, predicate: impl Fn(&Token) -> bool) -> bool {
        self.tokens.last().is_some_and(|last| last.span.end == self.location && predicate(&last.token))
    }

    fn read_unquoted(&mut self) -> QueryResult<Token> {
        let word_length =
            self.remaining.find(|next| !is_word_character(next)).unwrap_or(self.remaining.len());
        let word = &self.remaining[..word_length];
        if word_length > 0 && self.is_adjacent_to(|token| *token == Token::Period) {
            return Ok(make_name(self.consume(word_length)));
        }
        if let Some((prefix, digits)) = word.strip_prefix('0').and_then(|rest| rest.split_at_checked(1))
            && !digits.is_empty()
            && let Some(literal) = make_binary_literal(prefix, digits)
        {
            self.consume(word_length);
            return Ok(literal);
        }
        let number = &self.remaining[..measure_number(self.remaining)];
        // `1st` is a name, and the dot of `t.1st` does not start a number.
        let is_name_prefix = number.len() < word_length && !number.contains(['e', 'E']);
        let follows_name = self.is_adjacent_to(|token| matches!(token, Token::Word(_)));
        if !(number.is_empty() || is_name_prefix || follows_name) {
            return Ok(Token::Number(self.consume(number.len()).to_owned(), false));
        }
        if word_length > 0 {
            self.consume(word_length);
            let is_unreserved =
                UNRESERVED_WORDS.split(' ').any(|candidate| candidate.eq_ignore_ascii_case(word));
            return Ok(if is_unreserved { make_name(word) } else { Token::make_word(word, None) });
        }
        match SYMBOLS.into_iter().find(|(symbol, _)| self.remaining.starts_with(symbol)) {
            Some((symbol, token)) => {
                self.consume(symbol.len());
                Ok(token)
            }
            None => Ok(Token::Char(self.consume_character().unwrap_or_default())),
        }
    }
}

fn make_name(name: &str) -> Token {
    Token::Word(Word { value: name.to_owned(), quote_style: None, keyword: Keyword::NoKeyword })
}

fn is_word_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '$') || !character.is_ascii()
}

/// Returns the length of the unsigned number at the start of `text`, or 0.
fn measure_number(text: &str) -> usize {
    if text.starts_with(['+', '-']) { 0 } else { crate::value::measure_number_prefix(text) }
}

/// Converts hexadecimal (`prefix` is `x`) or binary (`b`) digits to a literal of whole bytes.
fn make_binary_literal(prefix: &str, digits: &str) -> Option<Token> {
    let hex_digits = match prefix {
        "x" if digits.bytes().all(|digit| digit.is_ascii_hexdigit()) => digits.to_owned(),
        "b" if digits.bytes().all(|digit| matches!(digit, b'0' | b'1')) => {
            let to_byte = |bits: &[u8]| bits.iter().fold(0, |byte, bit| byte << 1 | (bit - b'0'));
            hex::encode(digits.as_bytes().rchunks(8).rev().map(to_byte).collect::<Vec<u8>>())
        }
        _ => return None,
    };
    Some(Token::HexStringLiteral("0".repeat(hex_digits.len() % 2) + &hex_digits))
}
