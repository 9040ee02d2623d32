//! A run of requests to a stateful model.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::task::JoinHandle;

use crate::connection::lock;
use crate::deadline::Deadline;
use crate::session::Session;
use crate::v1::sequence::Key;
use crate::{Error, Inputs, Lease, Model, Options, Outcome, Outputs, Reason, Result, Stream, v1};

/// The id of a sequence, made from a `u64` or a string.
#[derive(Clone, Debug)]
pub struct SequenceId(Key);

impl SequenceId {
    pub(crate) fn unique() -> Self {
        static HANDLES: AtomicU64 = AtomicU64::new(1);
        Self(Key::Handle(HANDLES.fetch_add(1, Ordering::Relaxed)))
    }
}

impl From<u64> for SequenceId {
    fn from(id: u64) -> Self {
        Self(Key::Id(id))
    }
}

impl From<&str> for SequenceId {
    fn from(id: &str) -> Self {
        Self(Key::TextId(id.to_owned()))
    }
}

/// Steps that a stateful model runs in order, from [`Model::sequence`].
///
/// Mark the last with [`Options::last_step`]. Without one, the daemon ends the sequence with a step
/// of zeros: at [`end`](Self::end), when it is dropped, or when the process dies.
///
/// A step that fails with [`Outcome::NotRun`] may be tried again. Any other step that did not run,
/// such as one whose future was dropped too early, fails those after it with
/// [`Reason::SequenceStepMissed`]. Drop the sequence then, and begin another.
pub struct Sequence {
    model: Model,
    name: v1::Sequence,
    progress: Arc<Mutex<Progress>>,
}

/// How far a sequence has come, if every step that may have run did.
#[derive(Clone, Debug, Default)]
pub(crate) struct Progress {
    /// Set while the daemon may hold the sequence open.
    open: Option<Arc<OpenSequence>>,
    has_ended: bool,
    /// Whether a step did not run, and its caller was not told in time to try again.
    has_missed_a_step: bool,
    /// The number of the latest step, if no one knows whether it ran.
    unconfirmed: Option<u64>,
    /// Whether the latest step may still be in Triton.
    may_be_running: bool,
}

impl Progress {
    fn check_is_in(&self, session: &Arc<Session>) -> Result<()> {
        if (self.open.as_ref()).is_none_or(|open| open.session.as_ptr() == Arc::as_ptr(session)) {
            return Ok(());
        }
        let message =
            "the daemon was stopped and started, which ended this sequence. Begin another.";
        Err(Error::new(Reason::SequenceLost, message))
    }
}

/// Lists a sequence among its session's holdings, until it is dropped.
#[derive(Debug)]
struct OpenSequence {
    session: Weak<Session>,
    first_step: u64,
}

impl OpenSequence {
    fn new(session: &Arc<Session>, first_step: u64, request: &v1::InferRequest) -> Arc<Self> {
        let (model, sequence) = (request.model.clone(), request.sequence.clone());
        lock(&session.sequences).insert(first_step, v1::holdings::OpenSequence { model, sequence });
        let session = Arc::downgrade(session);
        Arc::new(Self {
            session,
            first_step,
        })
    }
}

impl Drop for OpenSequence {
    fn drop(&mut self) {
        if let Some(session) = self.session.upgrade() {
            lock(&session.sequences).remove(&self.first_step);
        }
    }
}

/// Sends a request. If it is a step, its sequence counts it, unless it is refused.
pub(crate) async fn counted<T>(
    options: &Options,
    session: &Arc<Session>,
    number: u64,
    send: impl Future<Output = Result<T>>,
) -> Result<T> {
    let Some(progress) = &options.progress else {
        return send.await;
    };
    let before = lock(progress).clone();
    before.check_is_in(session)?;
    let open = || OpenSequence::new(session, number, &options.request);
    // Noted first, since the future may be dropped with the step on its way.
    *lock(progress) = Progress {
        open: Some(before.open.clone().unwrap_or_else(open)),
        has_ended: options.request.sequence_end,
        has_missed_a_step: false,
        unconfirmed: Some(number),
        may_be_running: true,
    };
    send.await.inspect_err(|error| {
        if error.outcome() == Outcome::NotRun {
            *lock(progress) = before;
        }
    })
}

impl Sequence {
    pub(crate) fn new(model: Model, id: SequenceId) -> Self {
        let name = v1::Sequence {
            key: Some(id.0),
            shared: false,
        };
        Self {
            model,
            name,
            progress: Arc::default(),
        }
    }

    /// Runs the next step.
    pub async fn step(&mut self, inputs: &Inputs<'_>) -> Result<Outputs<'static>> {
        self.step_with(inputs, &Options::new()).await
    }

    /// As [`step`](Self::step), with options.
    pub async fn step_with(
        &mut self,
        inputs: &Inputs<'_>,
        options: &Options,
    ) -> Result<Outputs<'static>> {
        let options = self.begin_step(options)?;
        let outcome = self.model.infer_with(inputs, &options).await;
        self.finish_step(outcome)
    }

    /// Runs the next step in a filled lease of the same model.
    pub async fn step_in<'a>(
        &mut self,
        lease: &'a mut Lease,
        options: &Options,
    ) -> Result<Outputs<'a>> {
        let (ours, theirs) = (&self.model, &lease.model);
        let is_same_model = (ours.name(), ours.version()) == (theirs.name(), theirs.version());
        if !is_same_model || !Arc::ptr_eq(&ours.client.session(), &theirs.client.session()) {
            let message = "a step's lease must be of the sequence's client, model and version";
            return Err(Error::new(Reason::InvalidRequest, message));
        }
        let options = self.begin_step(options)?;
        let outcome = lease.infer_with(&options).await;
        self.finish_step(outcome)
    }

    /// Runs the next step of a model that is decoupled too. Read it to its end before the next.
    pub async fn stream(&mut self, inputs: &Inputs<'_>, options: &Options) -> Result<Stream> {
        let options = self.begin_step(options)?;
        let outcome = self.model.stream_with(inputs, &options).await;
        // A last step may yet fail, and ending a sequence that is over is harmless.
        let stream = outcome.or_else(|error| self.finish_step(Err(error)))?;
        if (stream.first_error()).is_none_or(|error| error.outcome() == Outcome::Ran) {
            lock(&self.progress).unconfirmed = None;
        }
        Ok(stream)
    }

    /// Ends the sequence if it is open, and waits until it has ended. If its latest step was a
    /// stream, or timed out or was dropped, it does not wait: the daemon ends it after that step.
    pub async fn end(self) -> Result<()> {
        let waits = !lock(&self.progress).may_be_running;
        let Some(ending) = self.begin_end(waits) else {
            return Ok(());
        };
        let ended = async {
            let outcome = ending.await;
            outcome.map_err(|why| Error::new(Reason::Cancelled, why.to_string()))?
        };
        let session = self.model.client.session();
        if waits {
            return tokio::select! {
                biased;
                outcome = ended => outcome,
                why = session.outage() => Err(why),
            };
        }
        let now = Deadline::after(Duration::ZERO);
        let told = now.back_up(async { Ok(ended.await) }).await;
        told.unwrap_or(Ok(()))
    }

    fn begin_step(&self, options: &Options) -> Result<Options> {
        let mut progress = lock(&self.progress);
        if progress.has_missed_a_step {
            let message = "an earlier step of this sequence did not run. Begin another.";
            return Err(Error::new(Reason::SequenceStepMissed, message));
        }
        if progress.has_ended {
            let message = "this sequence has ended. Begin another.";
            return Err(Error::new(Reason::SequenceNotStarted, message));
        }
        progress.check_is_in(&self.model.client.session())?;
        let mut options = options.clone();
        options.request.sequence = Some(self.name.clone());
        self.model.name().clone_into(&mut options.request.model);
        // A later step must never start: the daemon may have forgotten that the sequence was lost.
        if progress.open.is_none() {
            // Another `Sequence` may have the caller's id open, and only a plain start is refused then.
            let has_own_id = !matches!(self.name.key, Some(Key::Handle(_)));
            options.request.sequence_start = has_own_id;
            options.request.sequence_start_if_closed = !has_own_id;
        }
        options.request.previous_step = progress.unconfirmed.unwrap_or_default();
        options.progress = Some(Arc::clone(&self.progress));
        // It stays so if the future is dropped before the step is sent.
        progress.has_missed_a_step = true;
        Ok(options)
    }

    fn finish_step<T>(&self, outcome: Result<T>) -> Result<T> {
        let mut progress = lock(&self.progress);
        let error = outcome.as_ref().err();
        match error.map_or(Outcome::Ran, Error::outcome) {
            Outcome::NotRun => {
                progress.has_missed_a_step =
                    error.is_some_and(|error| error.reason() == Reason::SequenceStepMissed);
                progress.check_is_in(&self.model.client.session())?;
                return outcome;
            }
            Outcome::Ran => progress.unconfirmed = None,
            _ => {}
        }
        progress.may_be_running = error.is_some_and(|error| !error.is_settled());
        if progress.has_ended && error.is_none() {
            progress.open = None;
        }
        outcome
    }

    fn begin_end(&self, waits: bool) -> Option<JoinHandle<Result<()>>> {
        let session = lock(&self.progress).open.take()?.session.upgrade()?;
        session.check().ok()?;
        Some(session.end_sequence(self.model.name(), &self.name, waits))
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        self.begin_end(false);
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Sequence"))
            .field("model", &self.model)
            .field("id", &self.name.key)
            .finish_non_exhaustive()
    }
}
