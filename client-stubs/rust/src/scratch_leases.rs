//! The leases that plain requests take by themselves, and can mostly do without.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::connection::lock;
use crate::deadline::Deadline;
use crate::region::{Region, is_about_room};
use crate::session::Session;
use crate::{Error, MemoryKind, Reason, Result, v1};

/// The daemon refuses a lease within this if it can never fit. Otherwise it first waits for room.
const PROMPT_ANSWER: Duration = Duration::from_millis(100);
/// For this long after a wait in vain, requests that can do without a new lease ask for none.
const REFUSAL_PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct ScratchLeases {
    last_refusal: Mutex<Option<Instant>>,
    /// Each of these leases has a clone, until its request has settled.
    claims: Arc<()>,
    /// One request at a time asks in turn, so that a lease that is being granted is not overlooked.
    turn: tokio::sync::Mutex<()>,
}

impl ScratchLeases {
    fn claim(&self, mut region: Region) -> Region {
        region.claim = Some(Arc::clone(&self.claims));
        region
    }

    fn is_busy(&self) -> bool {
        Arc::strong_count(&self.claims) > 1
    }

    fn pause_if_waited(&self, error: &Error, asked_at: Instant) -> bool {
        let was_slow = is_about_room(error) && asked_at.elapsed() >= PROMPT_ANSWER;
        let has_waited = was_slow || error.reason() == Reason::Timeout;
        if has_waited {
            *lock(&self.last_refusal) = Some(Instant::now());
        }
        has_waited
    }
}

/// Gives nothing if there is no room, while there is still time to do without.
pub(crate) async fn take_if_free(
    session: &Arc<Session>,
    byte_size: u64,
    deadline: Deadline,
) -> Result<Option<Region>> {
    let (scratch, asked_at) = (&session.scratch, Instant::now());
    if lock(&scratch.last_refusal).is_some_and(|when| when.elapsed() < REFUSAL_PAUSE) {
        return Ok(Region::take_idle(session, byte_size).map(|idle| scratch.claim(idle)));
    }
    let error = match take(session, byte_size, deadline.halfway(PROMPT_ANSWER)).await {
        Ok(region) => return Ok(Some(region)),
        Err(error) => error,
    };
    scratch.pause_if_waited(&error, asked_at);
    if is_about_room(&error) || (error.reason() == Reason::Timeout && !deadline.has_passed()) {
        return Ok(None);
    }
    Err(error)
}

/// Asks again for as long as earlier requests have leases to give back.
pub(crate) async fn take_in_turn(
    session: &Arc<Session>,
    byte_size: u64,
    deadline: Deadline,
) -> Result<Region> {
    let scratch = &session.scratch;
    let turn = async { Ok(scratch.turn.lock().await) };
    let _turn = deadline.limit("room for a lease", turn).await?;
    loop {
        let (was_busy, asked_at) = (scratch.is_busy(), Instant::now());
        let error = match take(session, byte_size, deadline).await {
            Ok(region) => return Ok(region),
            Err(error) => error,
        };
        let may_fit = scratch.pause_if_waited(&error, asked_at);
        if !(is_about_room(&error) && may_fit && (was_busy || scratch.is_busy())) {
            return Err(error);
        }
    }
}

async fn take(session: &Arc<Session>, byte_size: u64, deadline: Deadline) -> Result<Region> {
    let placement = Some(v1::Placement {
        memory: MemoryKind::Host.into(),
        device: String::new(),
    });
    let part = v1::LayoutPart {
        placement,
        byte_size,
    };
    let region = Region::obtain(session, &part, 0, deadline).await?;
    Ok(session.scratch.claim(region))
}
