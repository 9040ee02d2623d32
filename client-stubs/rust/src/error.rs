//! The one error type.

use std::error::Error as _;
use std::fmt;

use prost::Message;
use tonic::{Code, Status};

use crate::v1::{self, Outcome, Reason};

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. Its text says what happened and what to do.
#[derive(Clone, Debug)]
pub struct Error(Box<v1::Error>);

impl Error {
    /// The cause. Reasons are stable, so programs can match on them.
    pub fn reason(&self) -> Reason {
        self.0.reason()
    }

    /// Whether the model ran.
    pub fn outcome(&self) -> Outcome {
        self.0.outcome()
    }

    /// Whether a retry may succeed. A retry is safe after [`Outcome::NotRun`].
    pub fn is_retryable(&self) -> bool {
        self.0.retryable
    }

    /// The tensor at fault, if there is one.
    pub fn tensor(&self) -> Option<&str> {
        Some(self.0.tensor.as_str()).filter(|name| !name.is_empty())
    }

    /// After [`Reason::OutputTooSmall`], the bytes that the output needs.
    pub fn needed_byte_size(&self) -> Option<u64> {
        Some(self.0.needed_byte_size).filter(|&size| size > 0)
    }

    /// Triton's message, if the error came from Triton.
    pub fn upstream_message(&self) -> Option<&str> {
        Some(self.0.upstream_message.as_str()).filter(|text| !text.is_empty())
    }

    /// A refusal by this library: nothing was sent.
    pub(crate) fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self::from(v1::Error {
            reason: reason.into(),
            message: message.into(),
            retryable: matches!(reason, Reason::Timeout | Reason::DaemonUnavailable),
            settled: true,
            ..Default::default()
        })
    }

    pub(crate) fn of_tensor(reason: Reason, name: &str, fault: impl fmt::Display) -> Self {
        let mut error = Self::new(reason, format!("tensor {name:?} {fault}"));
        name.clone_into(&mut error.0.tensor);
        error
    }

    pub(crate) fn mismatch(name: &str, fault: impl fmt::Display) -> Self {
        Self::of_tensor(Reason::TensorMismatch, name, fault)
    }

    pub(crate) fn with_message(mut self, message: String) -> Self {
        self.0.message = message;
        self
    }

    /// The same error, for a request that the daemon may have.
    pub(crate) fn after_sending(mut self) -> Self {
        self.0.set_outcome(Outcome::Unknown);
        self.0.settled = false;
        self
    }

    /// The same error, for a request whose reply has come.
    pub(crate) fn after_running(mut self) -> Self {
        self.0.set_outcome(Outcome::Ran);
        self.0.settled = true;
        self
    }

    /// The same error, for a request that the daemon does not have.
    pub(crate) fn before_sending(mut self) -> Self {
        self.0.set_outcome(Outcome::NotRun);
        self.0.settled = true;
        self
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.0.settled
    }

    pub(crate) fn from_status(status: &Status, socket: &str) -> Self {
        let trailer = status.metadata().get_bin("tensorlease-error-bin");
        let bytes = trailer.and_then(|value| value.to_bytes().ok());
        if let Some(error) = bytes.and_then(|bytes| v1::Error::decode(bytes).ok()) {
            return error.into();
        }
        let causes = || std::iter::successors(status.source(), |&cause| cause.source());
        let detail = causes()
            .last()
            .map_or_else(|| status.message().to_owned(), ToString::to_string);
        if causes().any(<dyn std::error::Error>::is::<tonic::ConnectError>) {
            let message = format!(
                "cannot reach the tensorlease daemon at {socket}: {detail}. \
                 Start it, or name its socket in TENSORLEASE_SOCKET."
            );
            return Self::new(Reason::DaemonUnavailable, message);
        }
        match status.code() {
            Code::Unimplemented => Self::new(Reason::MethodUnknown, detail),
            Code::ResourceExhausted => Self::new(Reason::LimitExceeded, detail).after_sending(),
            _ => {
                let message = format!("the tensorlease daemon at {socket} went away: {detail}");
                Self::new(Reason::DaemonUnavailable, message).after_sending()
            }
        }
    }
}

impl From<v1::Error> for Error {
    fn from(mut error: v1::Error) -> Self {
        // Only inference states an outcome, and no other call runs a model.
        if error.outcome() == Outcome::Unspecified {
            error.set_outcome(Outcome::NotRun);
        }
        Self(Box::new(error))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}
