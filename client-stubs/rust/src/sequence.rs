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
/// of zeros: at [`end`](Self::end), when it is dropped, or when the process dies. Of these,
/// only `end` ends a [shared](Model::shared_sequence) one.
///
/// If a step does not run, as when its future is dropped too early, later ones fail with
/// [`Reason::SequenceStepMissed`]: drop the sequence and begin another. But a step that returns an
/// error with [`Outcome::NotRun`] may be retried.
pub struct Sequence {
    model: Model,
    name: v1::Sequence,
    progress: Mutex<Progress>,
}

/// A sequence's progress, assuming that every step which may have run did run.
#[derive(Clone, Default)]
struct Progress {
    /// Set while the daemon may hold the sequence open.
    open: Option<Arc<OpenSequence>>,
    /// Whether it is shared, and was started by another handle or in an earlier session.
    continues: bool,
    has_ended: bool,
    /// The number of the latest step, or 0 if it is known to have run. The next step names it, so
    /// that the daemon can refuse the next one if this one did not run.
    unconfirmed: u64,
    /// Whether the latest step may still be in Triton.
    may_be_running: bool,
}

impl Progress {
    fn has_begun(&self) -> bool {
        self.open.is_some() || self.continues
    }

    fn check_is_in(&self, session: &Arc<Session>) -> Result<()> {
        if (self.open.as_ref()).is_none_or(|open| open.session.as_ptr() == Arc::as_ptr(session)) {
            return Ok(());
        }
        let message =
            "the daemon was stopped and started, which ended this sequence. Begin another.";
        Err(Error::new(Reason::SequenceLost, message))
    }
}

/// Lists a sequence among its session's holdings until it is dropped, unless it is shared.
struct OpenSequence {
    session: Weak<Session>,
    first_step: u64,
}

impl OpenSequence {
    fn new(session: &Arc<Session>, request: &v1::InferRequest) -> Arc<Self> {
        let first_step = request.number;
        let (model, sequence) = (request.model.clone(), request.sequence.clone());
        if sequence.as_ref().is_some_and(|name| !name.shared) {
            let holding = v1::holdings::OpenSequence { model, sequence };
            lock(&session.sequences).insert(first_step, holding);
        }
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

impl Sequence {
    pub(crate) fn new(model: Model, id: SequenceId) -> Self {
        let name = v1::Sequence {
            key: Some(id.0),
            shared: false,
        };
        Self {
            model,
            name,
            progress: Mutex::default(),
        }
    }

    pub(crate) fn shared(model: Model, id: SequenceId, start: bool) -> Self {
        let mut sequence = Self::new(model, id);
        sequence.name.shared = true;
        lock(&sequence.progress).continues = !start;
        sequence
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
        let (this, deadline) = (&*self, options.deadline());
        let attempt = |session| async move {
            let (options, before) = this.begin_step(&session, options)?;
            let outcome = this
                .model
                .infer_in(session, inputs, &options, deadline)
                .await;
            this.finish_step(before, outcome)
        };
        this.model.with_session(attempt).await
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
        let (options, before) = self.begin_step(&ours.client.session(), options)?;
        let outcome = lease.infer_with(&options).await;
        self.finish_step(before, outcome)
    }

    /// Runs the next step of a model that is decoupled too. Read it to its end before the next.
    pub async fn stream(&mut self, inputs: &Inputs<'_>, options: &Options) -> Result<Stream> {
        let (this, deadline) = (&*self, options.deadline());
        let attempt = |session| async move {
            let (options, before) = this.begin_step(&session, options)?;
            let outcome = this
                .model
                .stream_in(session, inputs, &options, deadline)
                .await;
            // A last step may yet fail, and ending a sequence that is over is harmless.
            outcome.or_else(|error| this.finish_step(before, Err(error)))
        };
        let stream = this.model.with_session(attempt).await?;
        if (stream.first_error()).is_none_or(|error| error.outcome() == Outcome::Ran) {
            lock(&self.progress).unconfirmed = 0;
        }
        Ok(stream)
    }

    /// Ends the sequence if it is open, and waits until it has ended. If its latest step was a
    /// stream, or timed out or was dropped, it does not wait: the daemon ends it after that step.
    pub async fn end(self) -> Result<()> {
        let waits = !lock(&self.progress).may_be_running;
        let ending = if self.name.shared {
            self.begin_shared_end(waits)?
        } else {
            self.begin_end(waits)
        };
        let Some(ending) = ending else {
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

    /// Counts a step before it is sent, since its future may be dropped at any point. Returns its
    /// options, and the progress without it.
    fn begin_step(&self, session: &Arc<Session>, options: &Options) -> Result<(Options, Progress)> {
        let mut before = lock(&self.progress).clone();
        if before.has_ended {
            let message = "this sequence has ended. Begin another.";
            return Err(Error::new(Reason::SequenceNotStarted, message));
        }
        if self.name.shared && before.check_is_in(session).is_err() {
            // The numbers of its steps mean nothing in the new session.
            (before.open, before.continues, before.unconfirmed) = (None, true, 0);
        }
        before.check_is_in(session)?;
        let mut options = options.clone();
        let step = &mut options.request;
        self.model.name().clone_into(&mut step.model);
        step.sequence = Some(self.name.clone());
        step.sequence_start = !before.has_begun();
        (step.number, step.previous_step) = (session.next_number(), before.unconfirmed);
        let open = before.open.clone();
        *lock(&self.progress) = Progress {
            open: Some(open.unwrap_or_else(|| OpenSequence::new(session, step))),
            continues: before.continues,
            has_ended: step.sequence_end,
            unconfirmed: step.number,
            may_be_running: true,
        };
        Ok((options, before))
    }

    fn finish_step<T>(&self, before: Progress, outcome: Result<T>) -> Result<T> {
        let mut progress = lock(&self.progress);
        let error = outcome.as_ref().err();
        match error.map_or(Outcome::Ran, Error::outcome) {
            Outcome::NotRun => {
                *progress = before;
                if !self.name.shared {
                    progress.check_is_in(&self.model.client.session())?;
                }
                return outcome;
            }
            Outcome::Ran => progress.unconfirmed = 0,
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

    /// Any of the user's sessions can end it. After a last step, its id may be another's.
    fn begin_shared_end(&self, waits: bool) -> Result<Option<JoinHandle<Result<()>>>> {
        let progress = lock(&self.progress).clone();
        if progress.has_ended || !progress.has_begun() {
            return Ok(None);
        }
        let session = self.model.client.session();
        session.check()?;
        let ending = session.end_sequence(self.model.name(), &self.name, waits);
        Ok(Some(ending))
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        if !self.name.shared {
            self.begin_end(false);
        }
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
