//! A run of requests to a stateful model.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use tokio::task::JoinHandle;

use crate::daemon::lock;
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
pub struct Sequence {
    model: Model,
    name: v1::Sequence,
    progress: Arc<Mutex<Progress>>,
}

/// How far a sequence has come, if every step that may have run did.
#[derive(Clone, Debug, Default)]
pub(crate) struct Progress {
    /// The session in which it may be open.
    open_in: Option<Weak<Session>>,
    has_ended: bool,
}

impl Progress {
    fn check_is_in(&self, session: &Arc<Session>) -> Result<()> {
        if (self.open_in.as_ref()).is_none_or(|own| own.as_ptr() == Arc::as_ptr(session)) {
            return Ok(());
        }
        let message =
            "the daemon was stopped and started, which ended this sequence. Begin another.";
        Err(Error::new(Reason::SequenceLost, message))
    }
}

/// Sends a request. If it is a step, its sequence counts it, unless it is refused.
pub(crate) async fn counted<T>(
    options: &Options,
    session: &Arc<Session>,
    send: impl Future<Output = Result<T>>,
) -> Result<T> {
    let Some(progress) = &options.progress else {
        return send.await;
    };
    let before = lock(progress).clone();
    before.check_is_in(session)?;
    // Noted first, since the future may be dropped with the step on its way.
    *lock(progress) = Progress {
        open_in: Some(Arc::downgrade(session)),
        has_ended: options.request.sequence_end,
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
        outcome.or_else(|error| self.finish_step(Err(error)))
    }

    /// Ends the sequence if it is open, and waits until it has ended.
    pub async fn end(self) -> Result<()> {
        let Some(ending) = self.begin_end() else {
            return Ok(());
        };
        let outcome = ending.await;
        outcome.map_err(|why| Error::new(Reason::Cancelled, why.to_string()))?
    }

    fn begin_step(&self, options: &Options) -> Result<Options> {
        let progress = lock(&self.progress);
        if progress.has_ended {
            let message = "this sequence has ended. Begin another.";
            return Err(Error::new(Reason::SequenceNotStarted, message));
        }
        progress.check_is_in(&self.model.client.session())?;
        let mut options = options.clone();
        options.request.sequence = Some(self.name.clone());
        options.request.sequence_start = progress.open_in.is_none();
        options.progress = Some(Arc::clone(&self.progress));
        Ok(options)
    }

    fn finish_step<T>(&self, outcome: Result<T>) -> Result<T> {
        let mut progress = lock(&self.progress);
        match &outcome {
            Ok(_) if progress.has_ended => progress.open_in = None,
            Err(error) if error.outcome() == Outcome::NotRun => {
                progress.check_is_in(&self.model.client.session())?;
            }
            _ => {}
        }
        outcome
    }

    fn begin_end(&self) -> Option<JoinHandle<Result<()>>> {
        let session = lock(&self.progress).open_in.take()?.upgrade()?;
        session.check().ok()?;
        Some(session.end_sequence(self.model.name(), &self.name))
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        self.begin_end();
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
