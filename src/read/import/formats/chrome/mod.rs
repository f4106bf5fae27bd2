//! Chrome's JSON trace format, which says where and when an event was, but not what it means.

pub mod events;
pub mod flows;
pub mod links;
