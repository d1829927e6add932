//! Decodes binlog bytes and query results into packed values. Performs no I/O, and treats input as untrusted.

mod byte_reader;
mod charset;
mod codec;
mod column_format;
mod decimal;
mod jsonb;
mod rows;
mod temporal;

#[cfg(test)]
mod fuzz;

pub use byte_reader::{ByteReader, inflate};
pub use charset::{Charset, CodePage};
pub use codec::{Codec, UnknownLabel};
pub use rows::{RowLayout, RowsEvent, TableMap};
