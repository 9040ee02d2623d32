//! Keeps the calls that wait from taking all of a connection's places.
//!
//! The client keeps under 4,096 calls open, which any daemon allows. If calls that wait
//! took every place, the call that they wait for could never be sent. So they queue here instead,
//! which leaves room for those that the daemon answers at once, such as `Release`.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::deadline::Deadline;
use crate::{Error, Reason, Result};

const MOST_OPEN_REQUESTS: usize = 3072;
/// For each kind.
const RESERVED_PLACES: usize = 128;

/// A kind of call that may wait for one of another kind.
#[derive(Clone, Copy)]
pub(crate) enum CallKind {
    /// The first step of a sequence too, which may wait for a slot.
    Request,
    /// It waits for its reader.
    Stream,
    /// Of a sequence that has started.
    LaterStep,
    /// For room, or for Triton to be ready.
    Waiting,
}

/// The right to have one call open.
pub(crate) type Place = OwnedSemaphorePermit;

#[derive(Clone, Debug)]
pub(crate) struct CallLimit {
    shared: Arc<Semaphore>,
    reserved: [Arc<Semaphore>; 4],
}

impl CallLimit {
    pub fn new() -> Self {
        Self {
            shared: Arc::new(Semaphore::new(MOST_OPEN_REQUESTS)),
            reserved: std::array::from_fn(|_| Arc::new(Semaphore::new(RESERVED_PLACES))),
        }
    }

    /// Waits for a place.
    pub async fn enter(&self, kind: CallKind, deadline: Deadline) -> Result<Place> {
        if let Ok(place) = Arc::clone(&self.shared).try_acquire_owned() {
            return Ok(place);
        }
        let waiting = async {
            let place = tokio::select! {
                biased;
                place = Arc::clone(&self.shared).acquire_owned() => place,
                place = Arc::clone(&self.reserved[kind as usize]).acquire_owned() => place,
            };
            place.map_err(|why| Error::new(Reason::Internal, why.to_string()))
        };
        let what = "this client's other calls to finish";
        Box::pin(deadline.limit(what, waiting)).await
    }
}
