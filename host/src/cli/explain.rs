//! `rowmill explain`: prints the plan of each route.

use std::io::Write;

use anyhow::Result;
use rowmill_core::source::SourceState;

use crate::config::Pipeline;
use crate::pipeline;
use crate::query::{self, SchemaCache, ViewDetection};

pub fn print_plans(config: &Pipeline) -> Result<()> {
    let runtime = pipeline::create_runtime()?;
    let compiled = query::compile_pipeline(
        runtime.handle(),
        config,
        &SchemaCache::default(),
        ViewDetection::Fresh,
        &mut SourceState::new(),
    );
    let mut output = std::io::stdout().lock();
    for route in compiled.config.routes.iter().filter(|route| !route.is_feeder()) {
        writeln!(output, "route `{}`", route.name)?;
        let lines = match route.get_compiled_query() {
            Some(query) => query.explain(),
            None => vec![format!("for each row of {}", route.tables.qualified_name)],
        };
        for line in lines {
            writeln!(output, "  {line}")?;
        }
        for transform in &route.transforms {
            writeln!(output, "  then {}", transform.plugin)?;
        }
    }
    compiled.ensure_no_errors()
}
