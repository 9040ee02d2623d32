//! Limits the calls that stay open for long.
//!
//! The client keeps fewer than 4,096 calls open, which every daemon allows. If long calls used up
//! that limit, the call that they depend on could never be sent. So they are queued here, which
//! leaves room for calls that the daemon answers at once, such as `Release`.
//!
//! A `Settle` lasts as long as a hung model does, so those calls have places of their own.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::deadline::{Deadline, micros};
use crate::{Error, Reason, Result};

const MOST_OPEN_REQUESTS: usize = 3072;
/// For each kind.
const RESERVED_PLACES: usize = 128;
const MOST_OPEN_SETTLES: usize = 256;
/// How long a `Settle` stays open before it makes way for others that are queued.
const CROWDED_SETTLE: Duration = Duration::from_millis(100);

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
    settles: Arc<Semaphore>,
}

impl CallLimit {
    pub fn new() -> Self {
        Self {
            shared: Arc::new(Semaphore::new(MOST_OPEN_REQUESTS)),
            reserved: std::array::from_fn(|_| Arc::new(Semaphore::new(RESERVED_PLACES))),
            settles: Arc::new(Semaphore::new(MOST_OPEN_SETTLES)),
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

    /// Waits for a place. If the call must make way for others, it also gives its `timeout_us`.
    pub async fn enter_to_settle(&self) -> (Option<Place>, u64) {
        let place = Arc::clone(&self.settles).acquire_owned().await.ok();
        let is_crowded = self.settles.available_permits() < MOST_OPEN_SETTLES / 2;
        (
            place,
            if is_crowded {
                micros(CROWDED_SETTLE)
            } else {
                0
            },
        )
    }
}
