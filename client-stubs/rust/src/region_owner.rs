//! Who has a region: its user, or a request that has not settled.
//!
//! A borrow ends when its future is dropped or forgotten, but Triton keeps running. So a request
//! takes ownership of its memory, and returns it once Triton has finished.

use std::sync::Arc;

use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::region::Region;
use crate::session::Session;
use crate::{Error, Reason, Result};

pub(crate) struct RegionOwner {
    pub session: Arc<Session>,
    here: Option<Region>,
    away: Option<oneshot::Receiver<Region>>,
}

/// A region that a request has. Unless it is unpinned, it is released and never used again.
pub(crate) struct PinnedRegion {
    pub region: Region,
    owner: oneshot::Sender<Region>,
}

impl RegionOwner {
    pub fn new(region: Region) -> Self {
        Self {
            session: Arc::clone(&region.session),
            here: Some(region),
            away: None,
        }
    }

    /// Whether a request still has the region.
    pub fn is_away(&mut self) -> bool {
        match self.away.as_mut().map(oneshot::Receiver::try_recv) {
            None => {}
            Some(Err(TryRecvError::Empty)) => return true,
            Some(returned) => (self.here, self.away) = (returned.ok(), None),
        }
        false
    }

    /// Waits for the region to come back. It is safe to cancel.
    pub async fn region(&mut self) -> Result<&mut Region> {
        if let Some(away) = &mut self.away {
            tokio::select! {
                biased;
                region = away => self.here = region.ok(),
                why = self.session.outage() => return Err(why),
            }
            self.away = None;
        }
        self.session.check()?;
        let region = self.here.as_mut().ok_or_else(never_returned)?;
        region.check()?;
        Ok(region)
    }

    pub async fn pin(&mut self) -> Result<PinnedRegion> {
        let mut region = self.take().await?;
        region.is_reusable = false;
        let (owner, away) = oneshot::channel();
        self.away = Some(away);
        Ok(PinnedRegion { region, owner })
    }

    pub async fn take(&mut self) -> Result<Region> {
        self.region().await?;
        self.here.take().ok_or_else(never_returned)
    }
}

impl PinnedRegion {
    /// Nothing else can touch the region any more.
    pub fn unpin(mut self) {
        self.region.is_reusable = true;
        let _ = self.owner.send(self.region);
    }
}

fn never_returned() -> Error {
    let message = "this lease's last request never settled. Drop it and lease anew.";
    Error::new(Reason::LeaseLost, message)
}
