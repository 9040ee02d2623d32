//! Leases that concurrent callers take turns with.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::connection::lock;
use crate::{Error, Layout, Lease, Model, Reason, Result};

/// A fixed number of leases of one layout, from [`Model::pool`]. Clones share them.
///
/// A lease is replaced if it is lost, as when the daemon is stopped and started, or if a reload of
/// the model outdated it.
#[derive(Clone, Debug)]
pub struct Pool {
    model: Model,
    layout: Layout,
    turns: Arc<Semaphore>,
    idle: Arc<Mutex<Vec<Lease>>>,
}

/// A [`Lease`] that goes back to its pool when it is dropped and its request has settled.
#[derive(Debug)]
pub struct PooledLease(Option<Turn>);

#[derive(Debug)]
struct Turn {
    lease: Lease,
    pool: Weak<Mutex<Vec<Lease>>>,
    _permit: OwnedSemaphorePermit,
}

impl Pool {
    pub(crate) async fn new(model: &Model, size: usize, layout: &Layout) -> Result<Self> {
        if size == 0 {
            let message = "a pool needs at least one lease";
            return Err(Error::new(Reason::InvalidRequest, message));
        }
        let mut idle = Vec::new();
        for _ in 0..size {
            idle.push(model.lease(layout).await?);
        }
        Ok(Self {
            model: model.clone(),
            layout: layout.clone(),
            turns: Arc::new(Semaphore::new(size)),
            idle: Arc::new(Mutex::new(idle)),
        })
    }

    /// Waits for a lease, first come first served. It starts as zeros, with the largest shapes.
    ///
    /// It is safe to cancel, as with [`tokio::time::timeout`].
    pub async fn acquire(&self) -> Result<PooledLease> {
        let permit = tokio::select! {
            biased;
            permit = Arc::clone(&self.turns).acquire_owned() => permit,
            why = self.model.client.outage() => return Err(why),
        };
        let permit = permit.map_err(|why| Error::new(Reason::Internal, why.to_string()))?;
        self.model.client.reach().await?;
        let lease = match self.take_idle().await {
            Some(lease) => lease,
            None => self.model.lease(&self.layout).await?,
        };
        Ok(PooledLease(Some(Turn {
            lease,
            pool: Arc::downgrade(&self.idle),
            _permit: permit,
        })))
    }

    async fn take_idle(&self) -> Option<Lease> {
        let mut lease = lock(&self.idle).pop()?;
        if lease.is_outdated || self.model.has_outgrown(&lease, &self.layout).await {
            return None;
        }
        lease.zero().await.ok()?;
        lease.tensors.reset();
        Some(lease)
    }
}

impl Turn {
    fn end(self) {
        if let Some(pool) = self.pool.upgrade() {
            lock(&pool).push(self.lease);
        }
    }
}

impl Drop for PooledLease {
    fn drop(&mut self) {
        let Some(mut turn) = self.0.take() else {
            return;
        };
        if !turn.lease.owner.is_away() {
            return turn.end();
        }
        let runtime = turn.lease.owner.session.connection.runtime.clone();
        runtime.spawn(async move {
            if turn.lease.owner.region().await.is_ok() {
                turn.end();
            }
        });
    }
}

impl Deref for PooledLease {
    type Target = Lease;

    fn deref(&self) -> &Lease {
        &self.0.as_ref().expect("only drop takes the lease").lease
    }
}

impl DerefMut for PooledLease {
    fn deref_mut(&mut self) -> &mut Lease {
        &mut self.0.as_mut().expect("only drop takes the lease").lease
    }
}
