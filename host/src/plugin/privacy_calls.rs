//! The `privacy` interface.

use anyhow::{Result, ensure};
use rowmill_core::transform::PrivacyStep;

use super::bindings::privacy;
use super::guest::Guest;

const MAX_STEPS: usize = 10_000;

impl Guest {
    fn add_privacy_step(&mut self, step: PrivacyStep) -> Result<()> {
        ensure!(
            self.rows.is_empty(),
            "`privacy` functions must be called in `configure`, before the first record"
        );
        ensure!(
            self.privacy_steps.len() < MAX_STEPS,
            "the plugin has made over {MAX_STEPS} `privacy` declarations"
        );
        self.privacy_steps.push(step);
        Ok(())
    }

    fn copy_name(&self, field: u32) -> Result<String> {
        self.names.resolve(field).map(str::to_owned)
    }

    fn copy_names(&self, fields: &[u32]) -> Result<Vec<String>> {
        fields.iter().map(|&field| self.copy_name(field)).collect()
    }
}

impl privacy::Host for Guest {
    fn declare_masked(&mut self, path: u32, visible_characters: u32) -> Result<()> {
        self.add_privacy_step(PrivacyStep::Mask { path: self.copy_name(path)?, visible_characters })
    }

    fn declare_dropped(&mut self, paths: Vec<u32>) -> Result<()> {
        self.add_privacy_step(PrivacyStep::Drop(self.copy_names(&paths)?))
    }

    fn declare_kept(&mut self, paths: Vec<u32>) -> Result<()> {
        self.add_privacy_step(PrivacyStep::Keep(self.copy_names(&paths)?))
    }

    fn declare_renamed(&mut self, names: Vec<(u32, u32)>) -> Result<()> {
        let names = names.into_iter().map(|(from, to)| Ok((self.copy_name(from)?, self.copy_name(to)?)));
        self.add_privacy_step(PrivacyStep::Rename(names.collect::<Result<_>>()?))
    }

    fn declare_camel_case(&mut self) -> Result<()> {
        self.add_privacy_step(PrivacyStep::CamelCase)
    }

    fn declare_added(&mut self, fields: Vec<u32>) -> Result<()> {
        self.add_privacy_step(PrivacyStep::Add(self.copy_names(&fields)?))
    }

    fn declare_key(&mut self, fields: Vec<u32>) -> Result<()> {
        self.add_privacy_step(PrivacyStep::SetKey(self.copy_names(&fields)?))
    }

    fn declare_copy(&mut self, source: Option<u32>, destination: Option<u32>) -> Result<()> {
        let source = source.map(|field| self.copy_name(field)).transpose()?;
        let destination = destination.map(|field| self.copy_name(field)).transpose()?;
        self.add_privacy_step(PrivacyStep::Copy { source, destination })
    }
}
