//! Classifies a logged statement by its keywords and identifiers. Unknown syntax gets the most conservative
//! classification.

use std::collections::BTreeSet;

use rowmill_core::record::TableName;

use super::tokens::{Token, tokenize};

#[derive(Debug, PartialEq)]
pub enum Statement {
    Begin {
        is_xa: bool,
    },
    Commit,
    Rollback,
    Savepoint(String),
    RollbackTo(String),
    XaCommit(String),
    XaRollback(String),
    Truncate(TableName),
    Ddl(Vec<TableName>, DdlEffect),
    DropDatabase(String),
    /// A write in statement format, with its possible target tables and all of its identifiers in lowercase.
    Write {
        targets: BTreeSet<TableName>,
        identifiers: BTreeSet<String>,
    },
    /// A statement that changes neither rows nor tables.
    Other,
}

/// The effect of a DDL statement on a table, in order of increasing impact.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum DdlEffect {
    /// Changes indexes, constraints, defaults or comments, but no column or value.
    MetadataOnly,
    /// Like `MetadataOnly`, but the rows may be copied, which recomputes generated columns.
    CopiesRows,
    /// Like `CopiesRows`, but a foreign key may be dropped.
    DropsForeignKey,
    /// Redefines, adds or drops columns. Comparing the definitions shows whether values changed.
    ChangesColumns,
    CreatesTable,
    /// Values or rows may have changed, or the name now refers to a different table.
    ChangesRows,
}

impl Statement {
    pub fn parse(sql: &str, database: &str, backslash_escapes: bool) -> Self {
        let mut tokens = tokenize(sql, backslash_escapes).peekable();
        // MariaDB logs `SET STATEMENT x = y FOR …` as it was written.
        if tokens.next_if(|token| token.is_keyword("SET")).is_some() {
            let wraps_statement = tokens.next_if(|token| token.is_keyword("STATEMENT")).is_some()
                && tokens.any(|token| token.is_keyword("FOR"));
            if !wraps_statement {
                return Self::Other;
            }
        }
        let Some(Token::Word(verb)) = tokens.find(|token| *token != Token::Punctuation('(')) else {
            return Self::Other;
        };
        let verb = verb.to_ascii_uppercase();
        match verb.as_str() {
            "BEGIN" => Self::Begin { is_xa: false },
            "COMMIT" => Self::Commit,
            "XA" => parse_xa(sql),
            "SAVEPOINT" | "ROLLBACK" => {
                let savepoint_name =
                    tokens.last().as_ref().and_then(Token::as_identifier).map(str::to_lowercase);
                match (savepoint_name, verb.as_str()) {
                    (Some(name), "SAVEPOINT") => Self::Savepoint(name),
                    (Some(name), _) => Self::RollbackTo(name),
                    (None, _) => Self::Rollback,
                }
            }
            "CREATE" | "ALTER" | "DROP" | "RENAME" | "TRUNCATE" | "REPAIR" | "OPTIMIZE" => {
                let tokens: Vec<Token> = tokens.collect();
                StatementParser { tokens: &tokens, database }.parse_ddl(&verb).unwrap_or(Self::Other)
            }
            "GRANT" | "REVOKE" | "FLUSH" | "ANALYZE" | "RELEASE" | "INSTALL" | "UNINSTALL" => Self::Other,
            _ => parse_write(tokens, database, matches!(verb.as_str(), "INSERT" | "REPLACE")),
        }
    }
}

fn parse_xa(sql: &str) -> Statement {
    let sql = sql.to_lowercase();
    match sql.split_whitespace().collect::<Vec<&str>>()[..] {
        [_, "start" | "begin", ..] => Statement::Begin { is_xa: true },
        [_, "commit", xid, ..] => Statement::XaCommit(xid.to_owned()),
        [_, "rollback", xid, ..] => Statement::XaRollback(xid.to_owned()),
        _ => Statement::Other,
    }
}

/// Collects the possible target tables of a write. The target of an insert precedes its column list and
/// values. In other statements, any identifier may be a target table.
fn parse_write(tokens: impl Iterator<Item = Token>, database: &str, is_insert: bool) -> Statement {
    let mut targets = BTreeSet::new();
    let mut identifiers = BTreeSet::new();
    let mut is_past_target = false;
    let mut qualifier = None::<String>;
    let mut previous_identifier = None::<String>;
    let is_valid_identifier =
        |name: &&str| name.len() <= 256 && !name.bytes().all(|byte| byte.is_ascii_digit());
    for token in tokens {
        if is_insert
            && (token == Token::Punctuation('(') || token.is_any_keyword(&["VALUES", "SELECT", "SET"]))
        {
            is_past_target = true;
        }
        if let Some(name) = token.as_identifier().filter(is_valid_identifier) {
            if !is_past_target {
                targets.insert(TableName::new(qualifier.as_deref().unwrap_or(database), name));
            }
            identifiers.insert(name.to_lowercase());
            qualifier = None;
            previous_identifier = Some(name.to_owned());
        } else {
            qualifier = if token == Token::Punctuation('.') { previous_identifier } else { None };
            previous_identifier = None;
        }
    }
    Statement::Write { targets, identifiers }
}

pub(super) struct StatementParser<'a> {
    pub tokens: &'a [Token],
    pub database: &'a str,
}

impl StatementParser<'_> {
    /// Consumes `keywords` and returns true if they are the next tokens.
    pub fn consume_keywords(&mut self, keywords: &[&str]) -> bool {
        let is_match = self.tokens.len() >= keywords.len()
            && self.tokens.iter().zip(keywords).all(|(token, keyword)| token.is_keyword(keyword));
        if is_match {
            self.tokens = &self.tokens[keywords.len()..];
        }
        is_match
    }

    fn parse_identifier(&mut self) -> Option<String> {
        self.tokens.split_off_first()?.as_identifier().map(str::to_owned)
    }

    pub fn parse_table_name(&mut self) -> Option<TableName> {
        if !self.consume_keywords(&["IF", "EXISTS"]) {
            self.consume_keywords(&["IF", "NOT", "EXISTS"]);
        }
        let first = self.parse_identifier()?;
        if self.tokens.first() != Some(&Token::Punctuation('.')) {
            return Some(TableName::new(self.database, first));
        }
        self.tokens = &self.tokens[1..];
        Some(TableName::new(first, self.parse_identifier()?))
    }

    /// Parses table names that are separated by commas or `TO`.
    fn parse_table_list(&self) -> Vec<TableName> {
        let items = self.tokens.split(|token| *token == Token::Punctuation(',') || token.is_keyword("TO"));
        items
            .filter_map(|tokens| StatementParser { tokens, database: self.database }.parse_table_name())
            .collect()
    }

    fn parse_ddl(mut self, verb: &str) -> Option<Statement> {
        let has_or_replace = self.consume_keywords(&["OR", "REPLACE"]);
        let mut drops_rows = false;
        while self
            .tokens
            .first()?
            .is_any_keyword(&["ONLINE", "IGNORE", "UNIQUE", "FULLTEXT", "SPATIAL", "VECTOR", "LOCAL"])
        {
            drops_rows |= self.tokens.split_off_first()?.is_keyword("IGNORE");
        }
        if self.consume_keywords(&["INDEX"]) {
            let on_keyword_index = self.tokens.iter().position(|token| token.is_keyword("ON"))?;
            self.tokens = &self.tokens[on_keyword_index + 1..];
            let effect = if self.tokens.iter().any(|token| token.is_keyword("COPY")) {
                DdlEffect::CopiesRows
            } else {
                DdlEffect::MetadataOnly
            };
            return Some(Statement::Ddl(vec![self.parse_table_name()?], effect));
        }
        if verb == "DROP" && (self.consume_keywords(&["DATABASE"]) || self.consume_keywords(&["SCHEMA"])) {
            return Some(Statement::DropDatabase(self.parse_table_name()?.name));
        }
        let is_table = self.consume_keywords(&["TABLE"]) || self.consume_keywords(&["TABLES"]);
        Some(match verb {
            "TRUNCATE" => Statement::Truncate(self.parse_table_name()?),
            _ if !is_table => Statement::Other,
            "CREATE" => {
                let effect = if self.consume_keywords(&["IF", "NOT", "EXISTS"]) {
                    DdlEffect::MetadataOnly
                } else if has_or_replace || self.tokens.iter().any(|token| token.is_keyword("SELECT")) {
                    DdlEffect::ChangesRows
                } else {
                    DdlEffect::CreatesTable
                };
                Statement::Ddl(vec![self.parse_table_name()?], effect)
            }
            "OPTIMIZE" => Statement::Ddl(self.parse_table_list(), DdlEffect::MetadataOnly),
            "ALTER" => {
                self.parse_alter(if drops_rows { DdlEffect::ChangesRows } else { DdlEffect::MetadataOnly })?
            }
            _ => Statement::Ddl(self.parse_table_list(), DdlEffect::ChangesRows),
        })
    }

    fn parse_alter(mut self, mut effect: DdlEffect) -> Option<Statement> {
        let mut tables = vec![self.parse_table_name()?];
        let mut depth = 0;
        let clauses = self.tokens.split(|token| {
            match token {
                Token::Punctuation('(') => depth += 1,
                Token::Punctuation(')') => depth -= 1,
                _ => {}
            }
            depth == 0 && *token == Token::Punctuation(',')
        });
        let mut adds_column = false;
        let mut drops_column = false;
        for tokens in clauses {
            let mut clause = StatementParser { tokens, database: self.database };
            let clause_effect = clause.classify_clause();
            if clause_effect > effect {
                effect = clause_effect;
            }
            adds_column |= clause_effect == DdlEffect::ChangesColumns && tokens[0].is_keyword("ADD");
            drops_column |= clause_effect == DdlEffect::ChangesColumns
                && tokens[0].is_keyword("DROP")
                && !tokens[1].is_keyword("PRIMARY");
            // The statement also affects the target of a rename or of a partition exchange.
            let is_table_rename = clause.consume_keywords(&["RENAME"])
                && !clause.tokens.first()?.is_any_keyword(&["COLUMN", "INDEX", "KEY"]);
            if let Some(index) = tokens.iter().position(|token| token.is_keyword("TABLE")) {
                clause.tokens = &tokens[index + 1..];
                tables.extend(clause.parse_table_name());
            } else if is_table_rename {
                if !clause.consume_keywords(&["TO"]) {
                    clause.consume_keywords(&["AS"]);
                }
                tables.extend(clause.parse_table_name());
            }
        }
        // A column may be dropped and added again under the same name.
        Some(Statement::Ddl(
            tables,
            if adds_column && drops_column { DdlEffect::ChangesRows } else { effect },
        ))
    }

    fn classify_clause(&self) -> DdlEffect {
        const INDEX_KEYWORDS: &[&str] =
            &["INDEX", "KEY", "UNIQUE", "FULLTEXT", "SPATIAL", "CONSTRAINT", "FOREIGN", "CHECK"];
        const METADATA_KEYWORDS: &[&str] = &[
            "LOCK",
            "ALTER",
            "COMMENT",
            "AUTO_INCREMENT",
            "ENABLE",
            "DISABLE",
            "DEFAULT",
            "CHARACTER",
            "CHARSET",
            "COLLATE",
            "STATS_PERSISTENT",
            "STATS_AUTO_RECALC",
            "STATS_SAMPLE_PAGES",
            "ANALYZE",
        ];
        const COPY_KEYWORDS: &[&str] = &[
            "ALGORITHM",
            "FORCE",
            "ENGINE",
            "ROW_FORMAT",
            "KEY_BLOCK_SIZE",
            "ORDER",
            "COMPRESSION",
            "ENCRYPTION",
            "TABLESPACE",
            "WITH",
            "WITHOUT",
            "PARTITION",
            "REMOVE",
            "REORGANIZE",
            "COALESCE",
            "REBUILD",
            "OPTIMIZE",
        ];
        const NON_COLUMN_KEYWORDS: &[&str] = &["PARTITION", "SYSTEM", "PERIOD"];
        let has_keyword = |keywords: &[&str]| self.tokens.iter().any(|token| token.is_any_keyword(keywords));
        match self.tokens {
            [] => DdlEffect::MetadataOnly,
            // Other storage engines may round values, or return different rows or none.
            [first, ..]
                if has_keyword(&["ENGINE"])
                    && !first.is_any_keyword(&["ADD", "MODIFY", "CHANGE", "DROP", "ALTER"])
                    && !has_keyword(&["INNODB", "MYISAM", "ARIA"]) =>
            {
                DdlEffect::ChangesRows
            }
            // Rows whose values are missing from the new partition lists are deleted.
            [first, ..] if first.is_keyword("REORGANIZE") && has_keyword(&["IN"]) => DdlEffect::ChangesRows,
            [first, second, ..]
                if first.is_keyword("DROP") && second.is_any_keyword(&["FOREIGN", "CONSTRAINT"]) =>
            {
                DdlEffect::DropsForeignKey
            }
            [first, ..] if first.is_keyword("ALGORITHM") && !has_keyword(&["COPY"]) => {
                DdlEffect::MetadataOnly
            }
            [first, ..]
                if first.is_any_keyword(COPY_KEYWORDS)
                    || (first.is_any_keyword(METADATA_KEYWORDS)
                        && !first.is_keyword("ALTER")
                        && has_keyword(COPY_KEYWORDS)) =>
            {
                DdlEffect::CopiesRows
            }
            [first, ..] if first.is_any_keyword(METADATA_KEYWORDS) => DdlEffect::MetadataOnly,
            // A primary key makes its columns NOT NULL, and a new constraint can copy the table.
            [first, second, ..]
                if first.is_keyword("ADD")
                    && second.is_keyword("CONSTRAINT")
                    && has_keyword(&["PRIMARY"]) =>
            {
                DdlEffect::ChangesColumns
            }
            [first, second, ..]
                if first.is_keyword("ADD")
                    && (second.is_any_keyword(&["CONSTRAINT", "FOREIGN", "CHECK"])
                        || (second.is_any_keyword(INDEX_KEYWORDS) && has_keyword(&["PARTITION"]))) =>
            {
                DdlEffect::CopiesRows
            }
            [first, second, ..]
                if first.is_any_keyword(&["ADD", "DROP", "RENAME"])
                    && second.is_any_keyword(INDEX_KEYWORDS) =>
            {
                DdlEffect::MetadataOnly
            }
            [first, second, ..] if first.is_keyword("ADD") && second.is_keyword("PARTITION") => {
                DdlEffect::CopiesRows
            }
            [first, second, ..]
                if first.is_any_keyword(&["ADD", "DROP"]) && !second.is_any_keyword(NON_COLUMN_KEYWORDS) =>
            {
                DdlEffect::ChangesColumns
            }
            [first, ..]
                if first.is_any_keyword(&["MODIFY", "CONVERT"]) && !has_keyword(&["TABLE", "PARTITION"]) =>
            {
                DdlEffect::ChangesColumns
            }
            // CHANGE with an unchanged name equals MODIFY. Otherwise, two columns may have swapped names.
            [first, arguments @ ..] if first.is_keyword("CHANGE") => {
                let names = match arguments {
                    [keyword, names @ ..] if keyword.is_keyword("COLUMN") => names,
                    names => names,
                };
                match names {
                    [old, new, ..] if old.as_identifier() == new.as_identifier() => DdlEffect::ChangesColumns,
                    _ => DdlEffect::ChangesRows,
                }
            }
            _ => DdlEffect::ChangesRows,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::DdlEffect::*;
    use super::*;

    fn parse_name(name: &str) -> TableName {
        name.split_once('.')
            .map_or(TableName::new("d", name), |(database, name)| TableName::new(database, name))
    }

    #[test]
    fn parses_ddl_tables_and_effect() {
        let cases: &[(&str, &[&str], DdlEffect)] = &[
            ("/* app */ alter table `a``b` add index (x), COMMENT 'drop, x'", &["a`b"], MetadataOnly),
            ("ALTER TABLE e . t ALTER x SET DEFAULT 'a\\', drop y'", &["e.t"], MetadataOnly),
            ("/*!40000 ALTER TABLE t DISABLE KEYS */", &["t"], MetadataOnly),
            ("CREATE UNIQUE INDEX i USING BTREE ON t (a)", &["t"], MetadataOnly),
            ("ALTER TABLE t MODIFY d DECIMAL(6,1), ALGORITHM=COPY", &["t"], ChangesColumns),
            ("ALTER TABLE t CHANGE COLUMN a `a` BIGINT", &["t"], ChangesColumns),
            ("ALTER TABLE t CHANGE a b INT, CHANGE b a INT", &["t"], ChangesRows),
            ("ALTER TABLE t DROP x, ADD x INT", &["t"], ChangesRows),
            ("ALTER IGNORE TABLE t ADD UNIQUE (x)", &["t"], ChangesRows),
            ("ALTER TABLE t DROP PARTITION p0, p1", &["t"], ChangesRows),
            ("ALTER TABLE t EXCHANGE PARTITION p WITH TABLE e.u", &["t", "e.u"], ChangesRows),
            ("ALTER TABLE t DROP FOREIGN KEY f", &["t"], DropsForeignKey),
            ("CREATE TABLE t AS SELECT 1", &["t"], ChangesRows),
            ("ALTER TABLE t RENAME TO u", &["t", "u"], ChangesRows),
            (
                "RENAME /* note */ TABLE t TO retired, -- why\n spare TO t",
                &["t", "retired", "spare", "t"],
                ChangesRows,
            ),
            ("DROP TABLE IF EXISTS `t`,\"u\" /* generated by server */", &["t", "u"], ChangesRows),
            ("SET STATEMENT max_statement_time=1 FOR CREATE TABLE t (k INT)", &["t"], CreatesTable),
        ];
        for &(sql, tables, effect) in cases {
            assert_eq!(
                Statement::parse(sql, "d", true),
                Statement::Ddl(tables.iter().copied().map(parse_name).collect(), effect),
                "{sql}"
            );
        }
    }

    #[test]
    fn classifies_other_statements() {
        let cases = [
            ("truncate t", Statement::Truncate(parse_name("t"))),
            ("DROP TEMPORARY TABLE t", Statement::Other),
            (
                "CREATE DEFINER=`a`@`b` TRIGGER x AFTER INSERT ON t FOR EACH ROW DELETE FROM u",
                Statement::Other,
            ),
            ("DROP SCHEMA IF EXISTS e", Statement::DropDatabase("e".into())),
            ("ROLLBACK TO `M`", Statement::RollbackTo("m".into())),
            ("ROLLBACK", Statement::Rollback),
            ("XA COMMIT X'7A',X'',1", Statement::XaCommit("x'7a',x'',1".into())),
        ];
        for (sql, statement) in cases {
            assert_eq!(Statement::parse(sql, "d", true), statement, "{sql}");
        }
    }

    #[test]
    fn insert_targets_exclude_selected_tables() {
        let parse_targets = |sql| match Statement::parse(sql, "d", true) {
            Statement::Write { targets, .. } => targets,
            other => panic!("{other:?}"),
        };
        let insert = parse_targets("INSERT INTO e.t (a) SELECT a FROM u");
        assert!(
            insert.contains(&parse_name("e.t"))
                && !insert.contains(&parse_name("t"))
                && !insert.contains(&parse_name("u"))
        );
        assert!(parse_targets("UPDATE t JOIN u USING (k) SET u.a = 1").contains(&parse_name("u")));
    }
}
