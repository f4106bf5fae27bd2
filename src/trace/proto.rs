//! The messages of `protos/`, generated at build time.
#![allow(dead_code, clippy::enum_variant_names)]

include!(concat!(env!("OUT_DIR"), "/perfetto.protos.rs"));

pub mod collector {
    include!(concat!(env!("OUT_DIR"), "/gpufetto.rs"));
}

/// Field numbers, as `field::message_name::FIELD_NAME`.
pub mod field {
    include!(concat!(env!("OUT_DIR"), "/fields.rs"));
}
