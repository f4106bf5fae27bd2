//! A Perfetto producer, which makes a process a data source of `traced`. It implements the
//! service's socket protocol and its shared-memory ABI.

mod connection;
mod producer;
mod shared_memory;
mod socket;
mod writer;

pub use connection::TracedConnection;
pub use producer::{
    DATA_SOURCE_NAME, ServiceEvent, StartDataSource, producer_name, spawn_producer,
};
pub use socket::Address;
pub use writer::TraceWriter;
