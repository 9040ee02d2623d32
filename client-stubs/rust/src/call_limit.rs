//! Limits the calls that stay open for long.
//!
//! The daemon lets a connection's open calls hold 256 MiB, and number 32,768. If long calls used that
//! up, the call that they depend on could never be sent. So they are queued here, which leaves room
//! for calls that the daemon answers at once, such as `Release`. Each kind of call has its own
//! places. So does each model, in case one hangs.
//!
//! A `Settle` lasts as long as a hung model does, so those calls have places of their own.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::connection::lock;
use crate::deadline::{Deadline, micros};
use crate::{Error, Reason, Result};

const MOST_OPEN_REQUESTS: usize = 3072;
/// A request takes another place for each, of its inline inputs.
const PLACE_BYTES: usize = 32 << 10;
const MOST_OPEN_SETTLES: usize = 256;
/// How long a `Settle` stays open before it makes way for others that are queued.
const CROWDED_SETTLE: Duration = Duration::from_millis(100);

/// A class of calls with its own limit.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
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

type Shares = HashMap<(CallKind, String), Arc<Semaphore>>;

#[derive(Clone, Debug)]
pub(crate) struct CallLimit {
    shares: Arc<Mutex<Shares>>,
    settles: Arc<Semaphore>,
}

impl CallLimit {
    pub fn new() -> Self {
        Self {
            shares: Arc::default(),
            settles: Arc::new(Semaphore::new(MOST_OPEN_SETTLES)),
        }
    }

    /// Waits for a place. `model` is empty unless the call is a request.
    pub async fn enter(
        &self,
        kind: CallKind,
        model: &str,
        inline_bytes: usize,
        deadline: Deadline,
    ) -> Result<Place> {
        let share = lock(&self.shares)
            .entry((kind, model.to_owned()))
            .or_insert_with(|| Arc::new(Semaphore::new(MOST_OPEN_REQUESTS)))
            .clone();
        let places = (1 + inline_bytes / PLACE_BYTES).min(MOST_OPEN_REQUESTS);
        let places = u32::try_from(places).unwrap_or(1);
        if let Ok(place) = Arc::clone(&share).try_acquire_many_owned(places) {
            return Ok(place);
        }
        let waiting = async {
            let place = share.acquire_many_owned(places).await;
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
