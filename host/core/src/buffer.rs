//! Bounds the capacity that reusable buffers retain after a large row.

/// A reusable buffer with a larger capacity is freed after use.
pub const MAX_RETAINED_BYTES: usize = 4 << 20;

/// Clears `buffer`, and frees its allocation if the capacity exceeds `MAX_RETAINED_BYTES`.
#[inline]
pub fn clear_buffer(buffer: &mut Vec<u8>) {
    if buffer.capacity() > MAX_RETAINED_BYTES {
        *buffer = Vec::new();
    } else {
        buffer.clear();
    }
}
