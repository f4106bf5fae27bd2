//! The messages of `protos/`, generated at build time.
#![allow(dead_code, clippy::enum_variant_names)]

include!(concat!(env!("OUT_DIR"), "/perfetto.protos.rs"));

/// The messages that a traced process exchanges with `gpufetto record`.
pub mod collector {
    include!(concat!(env!("OUT_DIR"), "/gpufetto.rs"));
}

/// The number of each field, as the constant `field::message_name::FIELD_NAME`.
pub mod field {
    include!(concat!(env!("OUT_DIR"), "/fields.rs"));
}
