//! Puts a program's `tracing` spans and events in the same trace as its GPU work.

use std::fmt;

use tracing::field::{self, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Level, Subscriber};
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use super::abi::{AbiSlice, EventField, EventFieldValue, ProgramEvent};
use super::{emit, is_recording, text};

/// A `tracing` layer. Each time a span is entered it becomes a range, with its
/// fields as args, and is drawn on the GPU over the work launched inside it.
/// Events become marks.
///
/// ```
/// use tracing_subscriber::prelude::*;
///
/// tracing_subscriber::registry().with(gpufetto::Layer::new()).init();
/// let _step = tracing::info_span!("step", number = 1).entered();
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Layer;

impl Layer {
    /// Makes a layer that writes to whichever sessions are recording.
    pub fn new() -> Self {
        Self
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> tracing_subscriber::Layer<S> for Layer {
    /// A span's fields are kept even while idle, since a session may start before the span is
    /// entered.
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = OwnedFields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().replace(fields);
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(fields) = span.extensions_mut().get_mut::<OwnedFields>()
        {
            values.record(fields);
        }
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        if !is_recording() {
            return;
        }
        let Some(span) = context.span(id) else { return };
        let extensions = span.extensions();
        let fields = extensions.get::<OwnedFields>().map(OwnedFields::borrowed).unwrap_or_default();
        emit(&ProgramEvent::Push { name: text(span.name()), fields: AbiSlice::new(&fields) });
    }

    fn on_exit(&self, _: &Id, _: Context<'_, S>) {
        emit(&ProgramEvent::Pop);
    }

    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        if !is_recording() {
            return;
        }
        let mut fields = OwnedFields::default();
        event.record(&mut fields);
        let message = fields.0.extract_if(.., |(name, _)| *name == "message").last();
        let name = match &message {
            Some((_, OwnedValue::Text(message))) => message,
            _ => event.metadata().name(),
        };
        let mut fields = fields.borrowed();
        let level = Level::as_str(event.metadata().level());
        fields.push(EventField { name: text("level"), value: EventFieldValue::Text(text(level)) });
        emit(&ProgramEvent::Mark { name: text(name), fields: AbiSlice::new(&fields) });
    }
}

/// The fields of a span or an event, copied out of `tracing`.
#[derive(Default)]
struct OwnedFields(Vec<(&'static str, OwnedValue)>);

enum OwnedValue {
    Bool(bool),
    Int(i64),
    Uint(u64),
    Float(f64),
    Text(String),
}

impl OwnedFields {
    fn set(&mut self, field: &field::Field, value: OwnedValue) {
        self.0.retain(|&(name, _)| name != field.name());
        self.0.push((field.name(), value));
    }

    fn borrowed(&self) -> Vec<EventField<'_>> {
        let fields = self.0.iter().map(|(name, value)| EventField {
            name: text(name),
            value: match *value {
                OwnedValue::Bool(value) => EventFieldValue::Bool(value),
                OwnedValue::Int(value) => EventFieldValue::Int(value),
                OwnedValue::Uint(value) => EventFieldValue::Uint(value),
                OwnedValue::Float(value) => EventFieldValue::Float(value),
                OwnedValue::Text(ref value) => EventFieldValue::Text(text(value)),
            },
        });
        fields.collect()
    }
}

impl Visit for OwnedFields {
    fn record_bool(&mut self, field: &field::Field, value: bool) {
        self.set(field, OwnedValue::Bool(value));
    }

    fn record_i64(&mut self, field: &field::Field, value: i64) {
        self.set(field, OwnedValue::Int(value));
    }

    fn record_u64(&mut self, field: &field::Field, value: u64) {
        self.set(field, OwnedValue::Uint(value));
    }

    fn record_f64(&mut self, field: &field::Field, value: f64) {
        self.set(field, OwnedValue::Float(value));
    }

    fn record_str(&mut self, field: &field::Field, value: &str) {
        self.set(field, OwnedValue::Text(value.to_owned()));
    }

    fn record_debug(&mut self, field: &field::Field, value: &dyn fmt::Debug) {
        self.set(field, OwnedValue::Text(format!("{value:?}")));
    }
}
