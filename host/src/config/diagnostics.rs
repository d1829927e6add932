//! Collects a pipeline file's validation errors, to report them together.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use rowmill_core::error::suggest_alternatives;
use rowmill_core::settings::SourceLocation;
use serde_json::Value as Json;

use super::{FileOrStdio, Secret, Spanned, SpannedString, text};

pub struct Diagnostics {
    file: PathBuf,
    errors: Vec<(SourceLocation, String)>,
}

impl Diagnostics {
    pub fn new(file: &Path) -> Self {
        Self { file: file.to_owned(), errors: Vec::new() }
    }

    pub fn get_location<T>(&self, node: &Spanned<T>) -> SourceLocation {
        SourceLocation { file: self.file.clone(), line: node.line }
    }

    pub fn add_at_line(&mut self, line: u64, message: &str) {
        self.errors.push((SourceLocation { file: self.file.clone(), line }, redact_url_credentials(message)));
    }

    pub fn add<T>(&mut self, node: &Spanned<T>, message: impl Display) {
        self.add_at_line(node.line, &message.to_string());
    }

    /// Records the error, if any, at the line of `node`.
    pub fn ok_or_report<T, U>(&mut self, node: &Spanned<U>, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                self.add(node, format!("{error:#}"));
                None
            }
        }
    }

    /// Expands the variables in `text`, then passes the result to `parser`.
    pub fn parse<T>(&mut self, text: &SpannedString, parser: impl FnOnce(&str) -> Result<T>) -> Option<T> {
        self.ok_or_report(text, self.expand(&text.value).and_then(|expanded| parser(&expanded)))
    }

    pub fn expand(&self, text: &str) -> Result<String> {
        text::expand(text, &self.resolve_path(""))
    }

    pub fn expand_json(&self, json: &Json) -> Result<Json> {
        text::expand_json(json, &self.resolve_path(""))
    }

    /// Parses a secret. A value of the form `${file:PATH}` is re-read on every use, so the secret can be rotated.
    pub fn parse_secret(&mut self, text: Option<&SpannedString>) -> Option<Secret> {
        let file = text?
            .value
            .strip_prefix("${file:")
            .and_then(|rest| rest.strip_suffix('}'))
            .filter(|path| !path.contains('}'));
        Some(Secret { text: self.parse_text(text)?, file: file.map(|path| self.resolve_path(path)) })
    }

    /// Parses a list of strings or a comma-separated string.
    pub fn parse_list(&mut self, setting: &Spanned<Json>) -> Option<Vec<String>> {
        let list = self.expand_json(&setting.value).and_then(|json| text::parse_list(&json));
        self.ok_or_report(setting, list)
    }

    pub fn parse_text(&mut self, text: Option<&SpannedString>) -> Option<String> {
        self.parse(text?, |text| Ok(text.to_owned()))
    }

    /// Matches `text` against the names in `choices`, ignoring case. Errors refer to it as `description`.
    pub fn parse_choice<T: Copy>(
        &mut self,
        text: &SpannedString,
        description: &str,
        choices: &[(&str, T)],
    ) -> Option<T> {
        self.parse(text, |value| match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value)) {
            Some(&(_, choice)) => Ok(choice),
            None => bail!(
                "there is no {description} `{value}`{}",
                suggest_alternatives(value, choices.iter().map(|(name, _)| *name))
            ),
        })
    }

    /// Resolves `path` relative to the pipeline file's directory.
    pub fn resolve_path(&self, path: &str) -> PathBuf {
        self.file.with_file_name("").join(path.strip_prefix("./").unwrap_or(path))
    }

    pub fn parse_file_or_stdio(&mut self, text: &SpannedString) -> Option<FileOrStdio> {
        Some(match self.parse_text(Some(text))?.as_str() {
            "-" => FileOrStdio::Stdio,
            path => FileOrStdio::File(self.resolve_path(path)),
        })
    }

    /// Reports an error if `setting`, which the connector type `kind` requires, is absent.
    pub fn require_setting<'a, T>(
        &mut self,
        kind: &SpannedString,
        name: &str,
        setting: &'a Option<T>,
    ) -> Option<&'a T> {
        if setting.is_none() {
            self.add(kind, format!("type `{}` requires `{name}`", kind.value));
        }
        setting.as_ref()
    }

    pub fn into_result<T>(mut self, validated: Option<T>, yaml: &str) -> Result<T> {
        self.errors.sort();
        let lines: Vec<String> = self
            .errors
            .iter()
            .map(|(location, message)| format!("{location}: {}", super::redact_secrets(message, yaml)))
            .collect();
        match validated {
            Some(validated) if lines.is_empty() => Ok(validated),
            _ => bail!(lines.join("\nerror: ")),
        }
    }
}

/// Removes the credentials from a URL in `message`, which may quote a misplaced setting.
fn redact_url_credentials(message: &str) -> String {
    match message.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?.1))) {
        Some((scheme, host)) => format!("{scheme}://…@{host}"),
        None => message.to_owned(),
    }
}
