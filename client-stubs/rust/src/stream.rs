//! The answers of a decoupled model.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::sync::mpsc;

use crate::pending_request::PendingRequest;
use crate::tensor::Data;
use crate::{Client, Error, Outcome, Outputs, Result, v1};

/// A model's answers, from [`Model::stream`](crate::Model::stream).
///
/// An error comes after the answers that preceded it. Dropping the stream stops the model.
#[derive(Debug)]
pub struct Stream {
    /// The session lasts as long as its client.
    _client: Client,
    first: Option<Result<v1::InferResponse>>,
    responses: mpsc::Receiver<Result<v1::InferResponse>>,
}

impl Stream {
    /// Sends the request, and waits to hear that it was not refused.
    pub(crate) async fn open(client: Client, pending: PendingRequest) -> Result<Self> {
        let mut responses = pending.stream();
        match responses.recv().await {
            Some(Err(error)) if error.outcome() == Outcome::NotRun => Err(error),
            first => Ok(Self {
                _client: client,
                first,
                responses,
            }),
        }
    }

    /// The error that came in place of the first answer, if one did.
    pub(crate) fn first_error(&self) -> Option<&Error> {
        self.first.as_ref()?.as_ref().err()
    }

    /// The next answer, or `None` after the last. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Outputs<'static>>> {
        poll_fn(|context| futures_core::Stream::poll_next(Pin::new(&mut *self), context)).await
    }
}

impl futures_core::Stream for Stream {
    type Item = Result<Outputs<'static>>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = match self.first.take() {
            None => self.responses.poll_recv(context),
            first => Poll::Ready(first),
        };
        next.map_ok(|response| Outputs::new(response, |_| Data::NONE))
    }
}
