//! A request from its sending until it has settled, in a task that outlives its caller.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tonic::{Response, Status};

use crate::call_limit::{CallKind, Place};
use crate::custody::{Custody, Loan};
use crate::daemon::Stub;
use crate::deadline::Deadline;
use crate::region::Region;
use crate::session::{Resend, Session};
use crate::{Error, Reason, Result, v1};

/// How many responses of a stream may wait for their reader.
const BACKLOG: usize = 8;

pub(crate) struct Flight {
    session: Arc<Session>,
    request: v1::InferRequest,
    loan: Option<Loan>,
    deadline: Deadline,
    /// Kept until the request has settled, so that `Settle` always has one.
    _place: Place,
}

pub(crate) struct Answer {
    pub response: v1::InferResponse,
    /// The leases that the daemon made for large outputs.
    pub regions: Vec<Region>,
}

impl Flight {
    /// Waits for its turn, and takes the request's memory, which has settled, away from its user.
    pub async fn new(
        session: &Arc<Session>,
        mut kind: CallKind,
        mut request: v1::InferRequest,
        custody: Option<&mut Custody>,
        deadline: Deadline,
    ) -> Result<Self> {
        if request.sequence_start {
            let what = "the end of an earlier sequence with this id";
            deadline.limit(what, session.make_way_for(&request)).await?;
        } else if request.sequence.is_some() {
            kind = CallKind::LaterStep;
        }
        let place = session.daemon.calls.enter(kind, deadline).await?;
        let mut loan = None;
        if let Some(custody) = custody {
            loan = Some(custody.lend().await?);
        }
        request.session.clone_from(&session.token);
        request.number = session.next_number();
        Ok(Self {
            session: Arc::clone(session),
            request,
            loan,
            deadline,
            _place: place,
        })
    }

    pub fn number(&self) -> u64 {
        self.request.number
    }

    /// Dropping the future cancels the request.
    pub async fn infer(self) -> Result<Answer> {
        let (mut caller, answer) = oneshot::channel();
        tokio::spawn(async move {
            let outcome = tokio::select! {
                biased;
                () = caller.closed() => Err(cancelled()),
                outcome = self.call() => outcome,
            };
            let tell = |outcome| drop(caller.send(outcome));
            self.land(outcome, tell).await;
        });
        answer.await.unwrap_or_else(|_| Err(cancelled()))
    }

    /// Dropping the receiver cancels the request.
    pub fn stream(self) -> mpsc::Receiver<Result<v1::InferResponse>> {
        let (reader, responses) = mpsc::channel(BACKLOG);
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
            self.land(outcome, tell).await;
        });
        responses
    }

    fn message(&self) -> v1::InferRequest {
        v1::InferRequest {
            timeout_us: self.deadline.micros(),
            ..self.request.clone()
        }
    }

    async fn call(&self) -> Result<Answer> {
        let send = |mut stub: Stub| async move { stub.infer(self.message()).await };
        let call = self.session.call(self.deadline, Resend::IfNotRun, send);
        let mut response = call.await?;
        let adopt = |info| Region::adopt(&self.session, info, false);
        let regions: Result<_> = response.leases.drain(..).map(adopt).collect();
        let regions = regions.map_err(Error::after_sending)?;
        Ok(Answer { response, regions })
    }

    async fn relay(&self, reader: &mpsc::Sender<Result<v1::InferResponse>>) -> Result<()> {
        // A daemon that is going may refuse in place of the first response.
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
            next = (message.await?).map_err(|status| self.session.daemon.explain(&status))?;
        }
        Ok(())
    }

    /// Tells the caller at once, and gives the memory back when the request has settled.
    async fn land<T>(self, outcome: Result<T>, tell: impl FnOnce(Result<T>)) {
        let outcome = outcome.map_err(|error| match &self.loan {
            Some(loan) => loan.region.explain(error),
            None => error,
        });
        let repay = || self.loan.map(Loan::repay);
        if outcome.as_ref().err().is_none_or(Error::is_settled) {
            repay();
            return tell(outcome);
        }
        tell(outcome);
        if self.session.settle(self.request.number).await.is_ok() {
            repay();
        }
    }
}

fn cancelled() -> Error {
    Error::new(Reason::Cancelled, "the request was cancelled").after_sending()
}
