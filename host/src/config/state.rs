//! The `state` section, which selects the store for plugin state.

use schemars::JsonSchema;
use serde::Deserialize;

use super::section::SectionRegistry;
use super::{Diagnostics, RawServer, Section, SectionType, Server, SettingsStruct, SpannedString};

pub enum StateStore {
    Embedded,
    Redis(Box<Redis>),
}

#[derive(Clone)]
pub struct Redis {
    pub server: Server,
    /// The prefix of all of the pipeline's keys.
    pub prefix: String,
    /// The key prefix of another job's hashes, which are read when this pipeline has no value.
    pub adopted_prefix: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct RawRedis {
    /// Key prefix of this pipeline.
    prefix: Option<SpannedString>,
    /// Key prefix of another job's hashes.
    adopt: Option<SpannedString>,
}

impl SectionRegistry for StateStore {
    const TYPE_DESCRIPTION: &'static str = "state type";
    const TYPES: &'static [SectionType<Self>] = &[
        SectionType { names: &["embedded"], settings: &[], validate: |_, _| Some(Self::Embedded) },
        SectionType {
            names: &["redis"],
            settings: &[SettingsStruct::of::<RawServer>(), SettingsStruct::of::<RawRedis>()],
            validate: validate_redis,
        },
    ];
}

fn validate_redis(section: &Section<'_>, diagnostics: &mut Diagnostics) -> Option<StateStore> {
    let raw_server: RawServer = section.read(diagnostics)?;
    let settings: RawRedis = section.read(diagnostics)?;
    let prefix = diagnostics
        .parse_text(settings.prefix.as_ref())
        .unwrap_or_else(|| format!("rowmill:{}:", section.pipeline_name));
    let adopted_prefix = diagnostics.parse_text(settings.adopt.as_ref());
    let server = Server::validate(section, &raw_server, &["redis", "rediss"], diagnostics)?;
    Some(StateStore::Redis(Box::new(Redis { server, prefix, adopted_prefix })))
}
