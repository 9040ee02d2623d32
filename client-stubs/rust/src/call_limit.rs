//! Limits the calls that stay open for long.
//!
//! The client keeps fewer than 4,096 calls open, which every daemon allows. If long calls used up
//! that limit, the call that they depend on could never be sent. So they are queued here, which
//! leaves room for calls that the daemon answers at once, such as `Release`.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::deadline::Deadline;
use crate::{Error, Reason, Result};

const MOST_OPEN_REQUESTS: usize = 3072;
/// For each kind.
const RESERVED_PLACES: usize = 128;

/// A class of calls with its own limit.
#[derive(Clone, Copy)]
pub(crate) enum CallKind {
    /// A request, including the first step of a sequence, which may wait for a slot.
    Request,
    /// A stream, which waits for its reader.
    Stream,
    /// A step of a sequence that has started.
    LaterStep,
    /// A wait for free memory, or for Triton to be ready.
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
