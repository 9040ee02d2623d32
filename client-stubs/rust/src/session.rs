//! A session's token, leases and requests. It may be resumed many times.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tonic::{Response, Status};

use crate::connection::{Connection, RETRY_PAUSE, Stub, lock};
use crate::deadline::Deadline;
use crate::lease_cache::LeaseCache;
use crate::scratch_leases::ScratchLeases;
use crate::{Error, Outcome, Reason, Result, v1};

#[derive(Clone, Debug)]
pub(crate) enum State {
    Open,
    /// There is no daemon just now.
    Away(Error),
    Ended(Error),
}

/// Whether a call that was lost with its daemon is sent again to the next.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Resend {
    /// It runs no model.
    Always,
    IfNotRun,
}

pub(crate) struct Session {
    pub connection: Connection,
    pub id: u64,
    pub token: String,
    pub cache: Mutex<LeaseCache>,
    pub scratch: ScratchLeases,
    /// Those that the daemon may hold open, by the number of their first step.
    pub sequences: Mutex<HashMap<u64, v1::holdings::OpenSequence>>,
    state: watch::Sender<State>,
    numbers: AtomicU64,
    /// The ends of sequences that are under way.
    endings: watch::Sender<Vec<v1::EndSequenceRequest>>,
}

impl Session {
    pub fn new(connection: Connection, opened: v1::SessionOpened) -> Arc<Self> {
        Arc::new(Self {
            connection,
            id: opened.session_id,
            token: opened.session,
            cache: Mutex::default(),
            scratch: ScratchLeases::default(),
            sequences: Mutex::default(),
            state: watch::Sender::new(State::Open),
            numbers: AtomicU64::new(1),
            endings: watch::Sender::default(),
        })
    }

    pub fn next_number(&self) -> u64 {
        self.numbers.fetch_add(1, Ordering::Relaxed)
    }

    /// What the next daemon must keep. It frees anything else that it has for us.
    pub fn holdings(&self) -> v1::Holdings {
        let lease_ids = lock(&self.cache).list_for_resuming();
        v1::Holdings {
            lease_ids,
            sequences: lock(&self.sequences).values().cloned().collect(),
        }
    }

    /// Moves to another state, unless the session has ended.
    pub fn enter(self: &Arc<Self>, next: State) {
        let unmapped = matches!(next, State::Ended(_)).then(|| lock(&self.cache).close());
        self.state.send_modify(|state| {
            if !matches!(state, State::Ended(_)) {
                *state = next;
            }
        });
        self.release(unmapped.unwrap_or_default());
    }

    /// Fails if the session has ended.
    pub fn check(&self) -> Result<()> {
        match &*self.state.borrow() {
            State::Ended(why) => Err(why.clone()),
            _ => Ok(()),
        }
    }

    /// Returns once the daemon has been away for too long, or the session has ended.
    pub async fn outage(&self) -> Error {
        let mut states = self.state.subscribe();
        loop {
            let _ = states.wait_for(|state| !matches!(state, State::Open)).await;
            if let Err(why) = self.reach(self.patience()).await {
                return why;
            }
        }
    }

    /// Makes a call, to the next daemon if this one is gone or going.
    pub async fn call<T, F>(
        &self,
        deadline: Deadline,
        resend: Resend,
        send: impl FnMut(Stub) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        // Each wrapper of an unpinned future would double its size.
        let call = pin!(self.call_patiently(deadline, resend, send));
        let outcome = deadline.back_up(call).await;
        match resend {
            Resend::Always => outcome.map_err(Error::before_sending),
            Resend::IfNotRun => outcome,
        }
    }

    /// As `call`, but also waits for a late response, since its leases must be released.
    pub async fn call_patiently<T, F>(
        &self,
        deadline: Deadline,
        resend: Resend,
        mut send: impl FnMut(Stub) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut patience = None;
        loop {
            let reached = self.reach(patience.unwrap_or_else(|| self.patience()));
            deadline.limit("the next daemon", reached).await?;
            let error = match send(self.connection.stub.clone()).await {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) => deadline.quote_in(self.connection.explain(&status)),
            };
            let is_safe = resend == Resend::Always || error.outcome() == Outcome::NotRun;
            let patience = patience.get_or_insert_with(|| self.patience());
            if !is_for_next_daemon(&error) || !is_safe || patience.has_passed() {
                return Err(error);
            }
            let pause = async {
                sleep(RETRY_PAUSE).await;
                Ok(())
            };
            deadline.limit("the next daemon", pause).await?;
        }
    }

    /// Waits until a request can touch no memory. It fails only when the session has ended.
    pub async fn settle(&self, number: u64) -> Result<()> {
        let send = |mut stub: Stub| async move {
            let (_place, timeout_us) = self.connection.calls.enter_to_settle().await;
            let request = v1::SettleRequest {
                session: self.token.clone(),
                number,
                timeout_us,
            };
            stub.settle(request).await
        };
        while self.tell(send).await.is_err() {
            self.check()?;
            sleep(RETRY_PAUSE).await;
        }
        Ok(())
    }

    /// Gives leases back in the background.
    pub fn release(self: &Arc<Self>, lease_ids: impl IntoIterator<Item = u64>) {
        for lease_id in lease_ids {
            let session = Arc::clone(self);
            self.connection.runtime.spawn(async move {
                let send = |mut stub: Stub| {
                    let session = session.token.clone();
                    async move { stub.release(v1::ReleaseRequest { session, lease_id }).await }
                };
                if session.check().is_ok() {
                    let _ = session.tell(send).await;
                }
                // GPU memory and a failed ensemble's inputs outlast the session, until released.
                if session.check().is_err() {
                    let _ = send(session.connection.stub.clone()).await;
                }
            });
        }
    }

    /// Ends a sequence in the background. Unless it `waits`, the task finishes as soon as the daemon
    /// knows, so that the call does not stay open behind a step.
    pub fn end_sequence(
        self: Arc<Self>,
        model: &str,
        name: &v1::Sequence,
        waits: bool,
    ) -> JoinHandle<Result<()>> {
        let request = v1::EndSequenceRequest {
            session: self.token.clone(),
            model: model.to_owned(),
            sequence: Some(name.clone()),
            timeout_us: u64::from(!waits),
        };
        self.endings.send_modify(|ends| ends.push(request.clone()));
        self.connection.runtime.clone().spawn(async move {
            let request = &request;
            let send = |mut stub: Stub| async move { stub.end_sequence(request.clone()).await };
            let outcome = self.tell(send).await;
            self.endings.send_modify(|ends| {
                if let Some(index) = ends.iter().position(|end| end == request) {
                    ends.swap_remove(index);
                }
            });
            match outcome {
                Err(error) if error.reason() != Reason::Timeout => Err(error),
                _ => Ok(()),
            }
        })
    }

    /// Keeps a first step from overtaking the end of an earlier sequence with its id.
    pub async fn make_way_for(&self, start: &v1::InferRequest) -> Result<()> {
        let is_in_the_way = |end: &v1::EndSequenceRequest| {
            end.model == start.model && end.sequence == start.sequence
        };
        let mut endings = self.endings.subscribe();
        let _ = (endings.wait_for(|ends| !ends.iter().any(is_in_the_way))).await;
        Ok(())
    }

    /// Makes a call that must reach a daemon. It retries for as long as the session lasts.
    async fn tell<T, F>(&self, mut send: impl FnMut(Stub) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        // The daemon refuses the calls of a connection that is full and makes no progress.
        let may_pass =
            |error: &Error| is_for_next_daemon(error) || error.reason() == Reason::LimitExceeded;
        loop {
            match self.call(Deadline::NEVER, Resend::Always, &mut send).await {
                Err(error) if may_pass(&error) && self.check().is_ok() => sleep(RETRY_PAUSE).await,
                outcome => return outcome,
            }
        }
    }

    pub fn patience(&self) -> Deadline {
        Deadline::after(self.connection.reconnect_wait)
    }

    /// Waits while the daemon is away. It fails if the session has ended.
    pub async fn reach(&self, patience: Deadline) -> Result<()> {
        let mut states = self.state.subscribe();
        let back = async {
            let _ = states.wait_for(|now| !matches!(now, State::Away(_))).await;
            Ok(())
        };
        let _ = patience.limit("the next daemon", back).await;
        match &*self.state.borrow() {
            State::Open => Ok(()),
            State::Away(why) | State::Ended(why) => Err(why.clone()),
        }
    }
}

/// Whether the daemon has exited or is shutting down, so that a call must go to the next.
fn is_for_next_daemon(error: &Error) -> bool {
    matches!(
        error.reason(),
        Reason::DaemonUnavailable | Reason::ShuttingDown | Reason::SessionUnknown
    )
}
