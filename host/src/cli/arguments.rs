//! Command-line arguments. The doc comments are the `--help` text.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Parser, Subcommand, ValueEnum, ValueHint};
use tracing::Level;

use super::{init, plugin};
use crate::config::Pipeline;

const EXAMPLES: &str = "Examples:
  export MYSQL_URL=mysql://user:password@localhost/shop SEARCH_URL=http://localhost:9200
  rowmill init shop.yaml             Generate a pipeline file for that database
  rowmill run shop.yaml --dry-run    Preview the output for a few rows
  rowmill run shop.yaml              Snapshot the tables, then stream their changes
  rowmill status shop.yaml           Show lag, throughput and errors
  rowmill verify shop.yaml           Compare the targets with the source";

/// Keeps Elasticsearch indexes and MySQL tables in sync with MySQL, through WebAssembly transforms.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Minimum log level: error, warn, info or debug
    #[arg(long, global = true, default_value = "info", value_name = "LEVEL", help_heading = "Logging")]
    pub log: Level,
    /// Log format; `auto` is `plain`, plus progress bars on a terminal
    #[arg(
        long,
        global = true,
        default_value = "auto",
        value_name = "FORMAT",
        ignore_case = true,
        help_heading = "Logging"
    )]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Auto,
    Plain,
    Json,
}

#[derive(Subcommand)]
pub enum Command {
    /// Generate a pipeline file from a database's tables
    #[command(after_help = "Examples:
  rowmill init shop.yaml --source mysql://me@db/shop --search http://search:9200
  rowmill init shop.yaml orders customers      Only these tables, with the URLs from the environment")]
    Init(init::Arguments),
    /// Validate the pipeline file, plugins, server settings, grants, tables and targets, without writing
    Check {
        #[command(flatten)]
        pipeline: PipelineArgs,
    },
    /// Print the plan of each query, with the tables and columns that it stores
    Explain {
        #[command(flatten)]
        pipeline: PipelineArgs,
    },
    /// Run a pipeline
    #[command(after_help = "Examples:
  rowmill run shop.yaml --once
  rowmill run shop.yaml --state /var/lib/rowmill/shop --log-format json")]
    Run {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// Process up to the source's current position, then exit; the exit code is 0 only if nothing is
        /// parked, paused or held
        #[arg(long)]
        once: bool,
        /// Preview the output for a few source rows, without writing to any sink
        #[arg(long)]
        dry_run: bool,
    },
    /// Show the lag, throughput, refreshes, plugins and parked rows of a running or stopped pipeline
    #[command(after_help = "Example:\n  rowmill status shop.yaml --json | jq .lag_seconds")]
    Status {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// List the parked (dead-lettered) rows, each with its error
    Parked {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// Retry the parked rows with their current values before listing
        #[arg(long)]
        retry: bool,
        /// Discard the malformed Kafka messages
        #[arg(long)]
        discard: bool,
        /// Print one JSON object per row, including the payload of a malformed message
        #[arg(long)]
        json: bool,
    },
    /// Request that a running or stopped pipeline re-read its tables
    #[command(after_help = "Example:\n  rowmill resync shop.yaml orders")]
    Resync {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// The table to re-read, as `name` or `database.name` [default: all tables]
        table: Option<String>,
        /// Confirm a held refresh or a route change that exposes a hidden field, instead of reading the tables again
        #[arg(long)]
        confirm: bool,
    },
    /// Compare the targets with the source, and report missing, stale and foreign documents or rows
    #[command(
        after_help = "Examples:\n  rowmill verify shop.yaml\n  rowmill verify shop.yaml orders --repair"
    )]
    Verify {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// The index or table to compare [default: all targets]
        target: Option<String>,
        /// Repair the differences; a stopped pipeline is run until the repair completes
        #[arg(long)]
        repair: bool,
        /// Also delete foreign documents, which no source row produced
        #[arg(long, requires = "repair")]
        delete_foreign: bool,
        /// Also run each query without transforms on the source, and compare the server's result with rowmill's
        #[arg(long)]
        server: bool,
    },
    /// Build a new index with the current mapping, verify it, and swap it with the old index
    #[command(after_help = "Example:\n  rowmill rebuild shop.yaml orders")]
    Rebuild {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// The index to rebuild; required if the pipeline writes to more than one
        index: Option<String>,
        /// Swap even if verification finds differences, or the new mapping rejects a foreign document
        #[arg(long)]
        force: bool,
        /// Omit the documents and fields that the pipeline does not produce
        #[arg(long)]
        delete_foreign: bool,
    },
    /// Create, build, test and inspect plugins
    #[command(
        subcommand,
        after_help = "Example:\n  rowmill plugin new adults --lang python && rowmill plugin build adults"
    )]
    Plugin(plugin::Command),
    /// Print the JSON Schema of pipeline files, for editors
    Schema,
    /// Print a shell completion script
    #[command(
        after_help = "Example:\n  rowmill completions bash > ~/.local/share/bash-completion/completions/rowmill"
    )]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct PipelineArgs {
    /// The pipeline file
    #[arg(value_hint = ValueHint::FilePath)]
    file: PathBuf,
    /// The state directory [default: .rowmill/NAME in the pipeline file's directory]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    state: Option<PathBuf>,
}

impl PipelineArgs {
    pub fn read_config(&self) -> Result<Pipeline> {
        Pipeline::read(&self.file)
    }

    pub fn get_state_directory(&self) -> Result<PathBuf> {
        match &self.state {
            Some(directory) => Ok(directory.clone()),
            None => Pipeline::get_default_state_directory(&self.file),
        }
    }
}
