//! Reads what each call waited for from the `cuda_sync` events, which have the call's id.

use crate::read::import::document::model::{Document, EventKind};
use crate::read::import::document::store::Store;
use crate::trace::activity::{Api, Dependency, EventId, StreamId};

/// Fills in the document's dependencies. Kineto has already matched each wait with the call that
/// recorded its event, so every such call is given an event of its own, numbered like the call.
pub fn read_dependencies(document: &mut Document, store: &Store) {
    let api = document.header.api.unwrap_or(Api::Cuda);
    for wait in document.events.iter().filter(|event| event.kind == EventKind::Wait) {
        let number = |name| store.number_arg(wait.args, name);
        let device = number("device").unwrap_or(0) as u32;
        let stream = |name| number(name).map(|number| StreamId { api, scope: device, number });
        let mut event = None;
        if let Some(record) = number("wait_on_cuda_event_record_corr_id")
            && let Some(stream) = stream("wait_on_stream")
        {
            let dependency = Dependency::RecordEvent { event: EventId(record), stream };
            document.dependencies.insert(record, dependency);
            event = Some(EventId(record));
        }
        let dependency = match &**store.text(wait.name) {
            "Stream Wait Event" => stream("stream")
                .zip(event)
                .map(|(stream, event)| Dependency::StreamWaitEvent { stream, event }),
            "Event Sync" => event.map(Dependency::SynchronizeEvent),
            "Stream Sync" => stream("stream").map(Dependency::SynchronizeStream),
            "Context Sync" => Some(Dependency::SynchronizeContext { api, context: device }),
            _ => None,
        };
        if let (Some(id), Some(dependency)) = (wait.correlation, dependency) {
            document.dependencies.insert(id.get(), dependency);
        }
    }
}
