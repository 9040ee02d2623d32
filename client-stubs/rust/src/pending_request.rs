//! A request from its sending until it has settled, in a task that outlives its caller.

use std::sync::Arc;

use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tonic::{Response, Status};

use crate::call_limit::{CallKind, Place};
use crate::connection::Stub;
use crate::deadline::Deadline;
use crate::region_owner::{PinnedRegion, RegionOwner};
use crate::session::{Resend, Session};
use crate::{Error, Reason, Result, v1};

/// How many responses of a stream may wait for their reader.
const WINDOW: usize = 32;

pub(crate) struct PendingRequest {
    session: Arc<Session>,
    request: v1::InferRequest,
    pinned: Option<PinnedRegion>,
    deadline: Deadline,
    place: Place,
}

impl PendingRequest {
    /// Waits for its turn, and takes the request's memory, which has settled, away from its user.
    pub async fn new(
        session: &Arc<Session>,
        mut kind: CallKind,
        mut request: v1::InferRequest,
        owner: Option<&mut RegionOwner>,
        deadline: Deadline,
    ) -> Result<Self> {
        if request.sequence_start {
            let what = "the end of an earlier sequence with this id";
            deadline.limit(what, session.make_way_for(&request)).await?;
        } else if request.sequence.is_some() {
            kind = CallKind::LaterStep;
        }
        let inline_bytes = request.inputs.iter().map(Message::encoded_len).sum();
        let calls = &session.connection.calls;
        let place = calls
            .enter(kind, &request.model, inline_bytes, deadline)
            .await?;
        let mut pinned = None;
        if let Some(owner) = owner {
            pinned = Some(owner.pin().await?);
        }
        request.session.clone_from(&session.token);
        if request.sequence.is_none() {
            request.number = session.next_number();
        }
        // With this, the daemon makes no lease for outputs.
        request.inline_limit = Some(u64::MAX);
        Ok(Self {
            session: Arc::clone(session),
            request,
            pinned,
            deadline,
            place,
        })
    }

    /// Dropping the future cancels the request.
    pub async fn infer(self) -> Result<v1::InferResponse> {
        let (mut caller, answer) = oneshot::channel();
        tokio::spawn(async move {
            let outcome = tokio::select! {
                biased;
                () = caller.closed() => Err(cancelled()),
                outcome = self.call() => outcome,
            };
            let tell = |outcome| drop(caller.send(outcome));
            self.finish(outcome, tell).await;
        });
        answer.await.unwrap_or_else(|_| Err(cancelled()))
    }

    /// Dropping the receiver cancels the request.
    pub fn stream(self) -> mpsc::Receiver<Result<v1::InferResponse>> {
        let (reader, responses) = mpsc::channel(WINDOW);
        tokio::spawn(async move {
            let outcome = tokio::select! {
                biased;
                () = reader.closed() => Err(cancelled()),
                outcome = self.relay(&reader) => outcome,
            };
            let tell = |outcome: Result<()>| {
                if let Err(error) = outcome {
                    // A slow reader must not hold the memory up.
                    tokio::spawn(async move { reader.send(Err(error)).await });
                }
            };
            self.finish(outcome, tell).await;
        });
        responses
    }

    fn message(&self) -> v1::InferRequest {
        v1::InferRequest {
            timeout_us: self.deadline.micros(),
            ..self.request.clone()
        }
    }

    async fn call(&self) -> Result<v1::InferResponse> {
        let send = |mut stub: Stub| async move { stub.infer(self.message()).await };
        self.session
            .call(self.deadline, Resend::IfNotRun, send)
            .await
    }

    async fn relay(&self, reader: &mpsc::Sender<Result<v1::InferResponse>>) -> Result<()> {
        // A daemon that is shutting down may send a refusal instead of the first response.
        let open = |mut stub: Stub| async move {
            let request = Some(self.message());
            let call = stub.infer_stream(v1::InferStreamRequest { request });
            let mut rest = call.await?.into_inner();
            Ok::<_, Status>(Response::new((rest.message().await?, rest)))
        };
        let opening = self.session.call(self.deadline, Resend::IfNotRun, open);
        let (mut next, mut rest) = opening.await?;
        while let Some(part) = next {
            let response = part.response.unwrap_or_default();
            reader.send(Ok(response)).await.map_err(|_| cancelled())?;
            let message = self.deadline.back_up(async { Ok(rest.message().await) });
            let explain = |status| {
                self.deadline
                    .quote_in(self.session.connection.explain(&status))
            };
            next = message.await?.map_err(explain)?;
        }
        Ok(())
    }

    /// Tells the caller at once, and gives the memory back when the request has settled.
    async fn finish<T>(self, outcome: Result<T>, tell: impl FnOnce(Result<T>)) {
        let outcome = outcome.map_err(|error| match &self.pinned {
            Some(pinned) => pinned.region.explain(error),
            None => error,
        });
        drop(self.place);
        // A step is settled even without memory, so that it cannot arrive late.
        let needs_settling = self.pinned.is_some() || self.request.sequence.is_some();
        let unpin = || self.pinned.map(PinnedRegion::unpin);
        if !needs_settling || outcome.as_ref().err().is_none_or(Error::is_settled) {
            unpin();
            return tell(outcome);
        }
        tell(outcome);
        if self.session.settle(self.request.number).await.is_ok() {
            unpin();
        }
    }
}

fn cancelled() -> Error {
    Error::new(Reason::Cancelled, "the request was cancelled").after_sending()
}
