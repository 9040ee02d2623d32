//! A run of requests to a stateful model.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::daemon::Stub;
use crate::deadline::Deadline;
use crate::session::{Resend, Session};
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
    /// The session in which it may be open.
    open_in: Option<Arc<Session>>,
    has_ended: bool,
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
            open_in: None,
            has_ended: false,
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
        self.finish_step(&options, outcome)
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
        self.finish_step(&options, outcome)
    }

    /// Runs the next step of a model that is decoupled too. Read it to its end before the next.
    pub async fn stream(&mut self, inputs: &Inputs<'_>, options: &Options) -> Result<Stream> {
        let options = self.begin_step(options)?;
        let outcome = self.model.stream_with(inputs, &options).await;
        let open_in = self.open_in.clone();
        let stream = self.finish_step(&options, outcome)?;
        // A last step may yet fail, and ending a sequence that is over is harmless.
        self.open_in = self.open_in.take().or(open_in);
        Ok(stream)
    }

    /// Ends the sequence if it is open, and waits until it has ended.
    pub async fn end(mut self) -> Result<()> {
        let outcome = self.ending().await;
        self.open_in = None;
        outcome
    }

    fn begin_step(&mut self, options: &Options) -> Result<Options> {
        if self.has_ended {
            let message = "this sequence has ended. Begin another.";
            return Err(Error::new(Reason::SequenceNotStarted, message));
        }
        let mut options = options.clone();
        options.request.sequence = Some(self.name.clone());
        options.request.sequence_start = self.open_in.is_none();
        if self.is_lost() {
            return Err(lost());
        }
        // Noted first, since the future may be dropped with the step on its way.
        (self.open_in).get_or_insert_with(|| self.model.client.session());
        self.has_ended = options.request.sequence_end;
        Ok(options)
    }

    fn finish_step<T>(&mut self, options: &Options, outcome: Result<T>) -> Result<T> {
        let is_start = options.request.sequence_start;
        match &outcome {
            Ok(_) if self.has_ended => self.open_in = None,
            Err(error) if error.outcome() == Outcome::NotRun => {
                self.has_ended = false;
                self.open_in.take_if(|_| is_start);
                if self.is_lost() {
                    return Err(lost());
                }
            }
            // The step may have waited for a new session.
            Ok(_) if is_start => self.open_in = Some(self.model.client.session()),
            _ => {}
        }
        outcome
    }

    fn is_lost(&self) -> bool {
        let latest = self.model.client.session();
        (self.open_in.as_ref()).is_some_and(|session| !Arc::ptr_eq(session, &latest))
    }

    fn ending(&self) -> impl Future<Output = Result<()>> + use<> {
        let session = self.open_in.clone().filter(|each| each.check().is_ok());
        let mut request = v1::EndSequenceRequest {
            model: self.model.name().to_owned(),
            sequence: Some(self.name.clone()),
            ..Default::default()
        };
        async move {
            let Some(session) = session else {
                return Ok(());
            };
            request.session.clone_from(&session.token);
            let request = &request;
            let send = |mut stub: Stub| async move { stub.end_sequence(request.clone()).await };
            session.call(Deadline::NEVER, Resend::Always, send).await?;
            Ok(())
        }
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        if let Some(session) = &self.open_in {
            session.daemon.runtime.spawn(self.ending());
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

fn lost() -> Error {
    let message = "the daemon was stopped and started, which ended this sequence. Begin another.";
    Error::new(Reason::SequenceLost, message)
}
