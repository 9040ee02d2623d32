//! Tracks a session's leases, and keeps idle ones mapped so that the next needs no call.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::mapping::Mapping;
use crate::{Error, Result, v1};

const MOST_IDLE_BYTES: u64 = 512 << 20;
const MOST_IDLE_TIME: Duration = Duration::from_secs(10);
/// For this long after the daemon ran short of memory, nothing is kept.
const SHORTAGE: Duration = Duration::from_secs(1);
const SMALLEST_CLASS: u64 = 64 << 10;
/// An idle lease serves requests down to this fraction of its size.
const MOST_SLACK: u64 = 4;

pub(crate) struct Idle {
    pub info: v1::LeaseInfo,
    pub map: Mapping,
    pub used: usize,
    since: Instant,
}

#[derive(Default)]
pub(crate) struct LeaseCache {
    /// Every lease, in use or idle, with why it was lost if it was.
    held: HashMap<u64, Result<()>>,
    /// Oldest first.
    idle: VecDeque<Idle>,
    last_shortage: Option<Instant>,
    is_closed: bool,
    /// The calls that are waiting for memory. Caching a lease meanwhile could starve them.
    pub queueing: usize,
    /// How often the leases have been listed for a new daemon to keep.
    pub listings: u64,
}

impl LeaseCache {
    pub fn add(&mut self, id: u64) {
        self.held.insert(id, Ok(()));
    }

    pub fn remove(&mut self, id: u64) {
        self.held.remove(&id);
    }

    /// The leases that the next daemon is to keep. It releases all others.
    pub fn list_for_resuming(&mut self) -> Vec<u64> {
        self.listings += 1;
        self.ids()
    }

    pub fn ids(&self) -> Vec<u64> {
        self.held.keys().copied().collect()
    }

    pub fn check(&self, id: u64) -> Result<()> {
        self.held.get(&id).cloned().unwrap_or(Ok(()))
    }

    pub fn lose(&mut self, ids: &[u64], why: &Error) {
        for id in ids {
            (self.held.entry(*id)).and_modify(|state| *state = Err(why.clone()));
        }
    }

    pub fn keep(&mut self, info: v1::LeaseInfo, map: Mapping, used: usize) {
        let since = Instant::now();
        self.idle.push_back(Idle {
            info,
            map,
            used,
            since,
        });
    }

    /// The smallest idle lease that fits.
    pub fn take(&mut self, byte_size: u64) -> Option<Idle> {
        let fitting = byte_size..=byte_size.saturating_mul(MOST_SLACK).max(SMALLEST_CLASS);
        let newest_first = self.idle.iter().enumerate().rev();
        let (index, _) = newest_first
            .filter(|(_, idle)| fitting.contains(&idle.info.byte_size))
            .filter(|(_, idle)| self.check(idle.info.id).is_ok())
            .min_by_key(|(_, idle)| idle.info.byte_size)?;
        self.idle.remove(index)
    }

    pub fn note_shortage(&mut self) {
        self.last_shortage = Some(Instant::now());
    }

    /// Unmaps the idle leases that are too old, too many or lost, and says which to release.
    pub fn surplus(&mut self) -> Vec<u64> {
        let is_short = (self.last_shortage).is_some_and(|when| when.elapsed() < SHORTAGE);
        let may_keep = !self.is_closed && !is_short && self.queueing == 0;
        let mut total: u64 = self.idle.iter().map(|idle| idle.info.byte_size).sum();
        let mut surplus = Vec::new();
        self.idle.retain(|idle| {
            let is_sound = matches!(self.held.get(&idle.info.id), Some(Ok(())));
            let is_wanted = total <= MOST_IDLE_BYTES && idle.since.elapsed() < MOST_IDLE_TIME;
            if may_keep && is_sound && is_wanted {
                return true;
            }
            total -= idle.info.byte_size;
            self.held.remove(&idle.info.id);
            surplus.push(idle.info.id);
            false
        });
        surplus
    }

    /// Keeps nothing from now on. Unmaps the idle leases, and says which to release.
    pub fn close(&mut self) -> Vec<u64> {
        self.is_closed = true;
        self.surplus()
    }
}

/// Rounds up by at most an eighth, so that sizes that vary a little share their leases.
pub(crate) fn size_class(byte_size: u64) -> u64 {
    let size = byte_size.max(SMALLEST_CLASS);
    let step = 1 << (size.ilog2() - 3);
    size.checked_next_multiple_of(step).unwrap_or(size)
}
