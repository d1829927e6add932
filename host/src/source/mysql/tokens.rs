//! A minimal SQL tokenizer, sufficient to find the identifiers in a statement.

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    /// A keyword, a number or an unquoted identifier.
    Word(String),
    /// An identifier in backticks or double quotes.
    QuotedIdentifier(String),
    /// A string in single quotes.
    StringLiteral,
    Punctuation(char),
}

impl Token {
    pub fn is_keyword(&self, keyword: &str) -> bool {
        matches!(self, Self::Word(word) if word.eq_ignore_ascii_case(keyword))
    }

    pub fn is_any_keyword(&self, keywords: &[&str]) -> bool {
        keywords.iter().any(|keyword| self.is_keyword(keyword))
    }

    pub fn as_identifier(&self) -> Option<&str> {
        match self {
            Self::Word(name) | Self::QuotedIdentifier(name) => Some(name),
            Self::StringLiteral | Self::Punctuation(_) => None,
        }
    }
}

pub fn tokenize(mut sql: &str, backslash_escapes: bool) -> impl Iterator<Item = Token> {
    let is_word_character = |character: char| {
        character.is_ascii_alphanumeric() || matches!(character, '_' | '$') || !character.is_ascii()
    };
    std::iter::from_fn(move || {
        sql = skip_whitespace_and_comments(sql);
        let first = sql.chars().next()?;
        if is_word_character(first) {
            let word_end = sql.find(|character| !is_word_character(character)).unwrap_or(sql.len());
            let (word, rest) = sql.split_at(word_end);
            sql = rest;
            return Some(Token::Word(word.to_owned()));
        }
        sql = &sql[1..];
        Some(match first {
            '`' => Token::QuotedIdentifier(read_quoted(&mut sql, first, false)),
            '"' => Token::QuotedIdentifier(read_quoted(&mut sql, first, backslash_escapes)),
            '\'' => {
                read_quoted(&mut sql, first, backslash_escapes);
                Token::StringLiteral
            }
            punctuation => Token::Punctuation(punctuation),
        })
    })
}

/// Returns `sql` without leading whitespace and comments. A versioned comment is tokenized as code, because
/// the server logs an unexecuted one as a plain comment.
fn skip_whitespace_and_comments(mut sql: &str) -> &str {
    loop {
        sql =
            sql.trim_start_matches(|character: char| character.is_ascii_whitespace() || character == '\x0b');

        sql = if let Some(code) = sql.strip_prefix("/*!").or(sql.strip_prefix("/*M!")) {
            code.trim_start_matches(|character: char| character.is_ascii_digit())
        } else if let Some(rest) = sql.strip_prefix("*/") {
            rest
        } else if let Some(comment) = sql.strip_prefix("/*") {
            comment.split_once("*/").map_or("", |(_, rest)| rest)
        } else if sql.starts_with('#')
            || sql.strip_prefix("--").is_some_and(|rest| rest.starts_with(char::is_whitespace))
        {
            sql.split_once('\n').map_or("", |(_, rest)| rest)
        } else {
            return sql;
        };
    }
}

/// Consumes `sql` through the closing `quote`, and returns the unescaped content.
fn read_quoted(sql: &mut &str, quote: char, backslash_escapes: bool) -> String {
    let mut content = String::new();
    let mut characters = sql.chars();
    while let Some(character) = characters.next() {
        if character == quote && !characters.as_str().starts_with(quote) {
            break;
        }
        let is_escape = character == quote || (character == '\\' && backslash_escapes);
        if is_escape {
            content.extend(characters.next());
        } else {
            content.push(character);
        }
    }
    *sql = characters.as_str();
    content
}
