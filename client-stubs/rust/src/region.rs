//! One lease's memory. Whoever owns the [`Region`] may touch it, and no one else.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::call_limit::CallKind;
use crate::connection::{Stub, lock};
use crate::deadline::Deadline;
use crate::lease_cache::size_class;
use crate::mapping::Mapping;
use crate::session::{Resend, Session};
use crate::{Error, MemoryKind, Reason, Result, v1};

/// The most that one `Write` or `Read` carries.
const CHUNK_BYTES: usize = 4 << 20;

pub(crate) struct Region {
    pub session: Arc<Session>,
    pub info: v1::LeaseInfo,
    /// None for GPU memory.
    pub map: Option<Mapping>,
    /// How many bytes from its start may not be zeros.
    pub used: usize,
    /// Whether dropping it keeps the lease for the next caller.
    pub is_reusable: bool,
    /// Set while it will come back once a plain request has settled.
    pub claim: Option<Arc<()>>,
}

impl Region {
    /// An idle lease of host memory that fits.
    pub fn take_idle(session: &Arc<Session>, byte_size: u64) -> Option<Self> {
        let idle = lock(&session.cache).take(byte_size)?;
        Some(Self {
            session: Arc::clone(session),
            info: idle.info,
            map: Some(idle.map),
            used: idle.used,
            is_reusable: true,
            claim: None,
        })
    }

    /// An idle lease that fits, or else a new one.
    pub async fn obtain(
        session: &Arc<Session>,
        part: &v1::LayoutPart,
        wait_us: u64,
        deadline: Deadline,
    ) -> Result<Self> {
        let is_host = part.placement.as_ref().map(v1::Placement::memory) == Some(MemoryKind::Host);
        if is_host && let Some(idle) = Self::take_idle(session, part.byte_size) {
            return Ok(idle);
        }
        // In a task of its own, so that a lease that is granted to a dropped future is given back.
        let (session, part) = (Arc::clone(session), part.clone());
        let asking = async move {
            // Rounding up must not make a lease wait or fail.
            if is_host && wait_us == 0 {
                match ask(&session, &part, size_class(part.byte_size), 0, deadline).await {
                    Err(error) if is_about_room(&error) => {}
                    outcome => return outcome,
                }
            }
            ask(&session, &part, part.byte_size, wait_us, deadline).await
        };
        let outcome = deadline.back_up(detached(Box::pin(asking))).await;
        outcome.map_err(Error::before_sending)
    }

    /// Takes charge of a lease that the daemon has granted. Dropping it gives that back.
    fn new(session: &Arc<Session>, info: v1::LeaseInfo) -> Self {
        lock(&session.cache).add(info.id);
        Self {
            session: Arc::clone(session),
            info,
            map: None,
            used: 0,
            is_reusable: true,
            claim: None,
        }
    }

    fn mapped(mut self) -> Result<Self> {
        if self.info.memory() == MemoryKind::Host {
            let map = Mapping::open(&self.info);
            self.map = Some(map.map_err(|why| unmappable(&self.info, &why))?);
        }
        Ok(self)
    }

    /// Notes that this many bytes from its start may be written.
    pub fn mark_used(&mut self, byte_size: u64) {
        let size = usize::try_from(byte_size).unwrap_or(usize::MAX);
        self.used = self.used.max(size);
    }

    /// Fails if the memory can be used no more.
    pub fn check(&self) -> Result<()> {
        self.session.check()?;
        lock(&self.session.cache).check(self.info.id)
    }

    /// Copies bytes in through the daemon.
    pub async fn upload(&self, start: usize, data: Bytes) -> Result<()> {
        for (index, chunk) in data.chunks(CHUNK_BYTES).enumerate() {
            let send = |mut stub: Stub| {
                let request = v1::WriteRequest {
                    session: self.session.token.clone(),
                    lease_id: self.info.id,
                    offset: (start + index * CHUNK_BYTES) as u64,
                    data: data.slice_ref(chunk),
                };
                async move { stub.write(request).await }
            };
            let call = self.session.call(Deadline::NEVER, Resend::Always, send);
            call.await.map_err(|error| self.explain(error))?;
        }
        Ok(())
    }

    /// Copies bytes out through the daemon.
    pub async fn download(&self, range: Range<usize>) -> Result<Vec<Bytes>> {
        let mut chunks = Vec::new();
        for offset in range.clone().step_by(CHUNK_BYTES) {
            let slice = v1::Slice {
                lease_id: self.info.id,
                offset: offset as u64,
                byte_size: CHUNK_BYTES.min(range.end - offset) as u64,
            };
            let send = |mut stub: Stub| async move {
                let (session, slice) = (self.session.token.clone(), Some(slice));
                stub.read(v1::ReadRequest { session, slice }).await
            };
            let call = self.session.call(Deadline::NEVER, Resend::Always, send);
            chunks.push(call.await.map_err(|error| self.explain(error))?.data);
        }
        Ok(chunks)
    }

    /// Detects a lost lease from a call's error. A new daemon reports it only as unknown.
    pub fn explain(&self, error: Error) -> Error {
        let known = match error.reason() {
            Reason::LeaseUnknown => self.check().err().unwrap_or(error),
            Reason::LeaseLost => error,
            _ => return error,
        };
        lock(&self.session.cache).lose(&[self.info.id], &known.clone().before_sending());
        known
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let kept = self.map.take().filter(|_| self.is_reusable);
        let mut cache = lock(&self.session.cache);
        if let Some(map) = kept {
            cache.keep(std::mem::take(&mut self.info), map, self.used);
            self.session.release(cache.surplus());
        } else {
            cache.remove(self.info.id);
            self.session.release([self.info.id]);
        }
    }
}

/// Runs work to its end, even if the caller stops waiting.
pub(crate) async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let outcome = tokio::spawn(work).await;
    outcome.map_err(|why| Error::new(Reason::Cancelled, why.to_string()))?
}

/// Where a slice lies in its lease.
pub(crate) fn range_of(slice: &v1::Slice) -> Range<usize> {
    let index = |position| usize::try_from(position).unwrap_or(usize::MAX);
    index(slice.offset)..index(slice.offset.saturating_add(slice.byte_size))
}

async fn ask(
    session: &Arc<Session>,
    part: &v1::LayoutPart,
    byte_size: u64,
    wait_us: u64,
    deadline: Deadline,
) -> Result<Region> {
    let send = |mut stub: Stub| async move {
        let request = v1::LeaseRequest {
            session: session.token.clone(),
            extent: Some(v1::lease_request::Extent::ByteSize(byte_size)),
            placement: part.placement.clone(),
            timeout_us: deadline.micros(),
            wait_us,
            register_meanwhile: true,
        };
        stub.lease(request).await
    };
    let _place = match wait_us {
        0 => None,
        _ => Some(
            (session
                .connection
                .calls
                .enter(CallKind::Waiting, "", 0, deadline))
            .await?,
        ),
    };
    let queueing = usize::from(wait_us > 0);
    loop {
        let listings = lock(&session.cache).listings;
        lock(&session.cache).queueing += queueing;
        let answer = session.call_patiently(deadline, Resend::Always, send).await;
        lock(&session.cache).queueing -= queueing;
        let region = Region::new(session, answer?.leases.pop().unwrap_or_default());
        // If the session was resumed meanwhile, the list of what to keep may have lacked this one.
        let is_listed = lock(&session.cache).listings == listings;
        if is_listed {
            return region.mapped();
        }
    }
}

pub(crate) fn is_about_room(error: &Error) -> bool {
    matches!(error.reason(), Reason::OutOfMemory | Reason::QuotaExceeded)
}

fn unmappable(info: &v1::LeaseInfo, why: &io::Error) -> Error {
    const NOT_SHARED: &str = "this process does not see the daemon's /dev/shm. Share it: \
        --ipc=container:NAME or --ipc=host in Docker, one memory-backed emptyDir at /dev/shm in a pod";
    let cause = match why.kind() {
        io::ErrorKind::NotFound => NOT_SHARED.to_owned(),
        _ => why.to_string(),
    };
    let message = format!("cannot map {}: {cause}", info.path);
    Error::new(Reason::MemoryUnavailable, message)
}
