//! Limits what one plugin instance allocates.

use wasmtime::ResourceLimiter;

const MAX_MEMORIES: usize = 4;
const MAX_TABLE_ELEMENTS: usize = 1 << 20;

/// Limits the total size of all linear memories of one instance.
pub struct MemoryLimiter {
    remaining_bytes: usize,
    /// Whether the instance trapped because an allocation exceeded the limit.
    pub is_exceeded: bool,
}

impl MemoryLimiter {
    pub fn new(max_bytes: usize) -> Self {
        Self { remaining_bytes: max_bytes, is_exceeded: false }
    }
}

impl ResourceLimiter for MemoryLimiter {
    fn memory_growing(
        &mut self,
        current_bytes: usize,
        desired_bytes: usize,
        _maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        let added_bytes = desired_bytes - current_bytes;
        self.is_exceeded = added_bytes > self.remaining_bytes;
        wasmtime::ensure!(!self.is_exceeded, "the memory limit is exceeded");
        self.remaining_bytes -= added_bytes;
        Ok(true)
    }

    fn table_growing(
        &mut self,
        _current: usize,
        desired_elements: usize,
        _maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        wasmtime::ensure!(
            desired_elements <= MAX_TABLE_ELEMENTS,
            "a table has over {MAX_TABLE_ELEMENTS} elements"
        );
        Ok(true)
    }

    fn memories(&self) -> usize {
        MAX_MEMORIES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_applies_to_all_memories_together() {
        let mut limiter = MemoryLimiter::new(100);
        assert!(limiter.memory_growing(0, 60, None).unwrap());
        assert!(limiter.memory_growing(0, 30, None).unwrap());
        assert!(limiter.memory_growing(30, 50, None).is_err());
        assert!(limiter.is_exceeded);
    }
}
