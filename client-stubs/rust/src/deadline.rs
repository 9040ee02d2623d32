//! A call's deadline.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::{Error, Reason, Result};

/// How long the daemon has to report a timeout. Only it knows whether the model ran.
const GRACE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    end: Option<Instant>,
    /// As the caller gave it, for errors.
    timeout: Duration,
}

impl Deadline {
    pub const NEVER: Self = Self {
        end: None,
        timeout: Duration::MAX,
    };

    pub fn after(timeout: Duration) -> Self {
        let end = Instant::now().checked_add(timeout);
        Self { end, timeout }
    }

    pub fn has_passed(self) -> bool {
        self.end.is_some_and(|end| end <= Instant::now())
    }

    /// Leaves half of the time for something else, if the first half is not too short.
    pub fn halfway(self, least: Duration) -> Self {
        let now = Instant::now();
        let end = (self.end).map(|end| end.min(now + least.max(end.duration_since(now) / 2)));
        Self { end, ..self }
    }

    /// What is left, for a request's `timeout_us`.
    pub fn micros(self) -> u64 {
        (self.end).map_or(0, |end| micros(end.duration_since(Instant::now())))
    }

    /// Bounds a wait in this process.
    pub async fn limit<T>(self, what: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(end) = self.end else {
            return work.await;
        };
        timeout_at(end, work).await.unwrap_or_else(|_| {
            let timeout = self.timeout;
            let message = format!("the timeout of {timeout:?} passed while waiting for {what}");
            Err(Error::new(Reason::Timeout, message))
        })
    }

    /// Bounds a call that carries this deadline, in case the daemon is frozen.
    pub async fn back_up<T>(self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let end = self.end.and_then(|end| end.checked_add(GRACE));
        let answer = Self { end, ..self }.limit("the daemon to answer", async { Ok(call.await) });
        answer.await.map_err(Error::after_sending)?
    }

    /// Puts the caller's timeout into an error of the daemon's, which knows only what was left.
    pub fn quote_in(self, error: Error) -> Error {
        if error.reason() == Reason::Timeout
            && self.end.is_some()
            && let Some((before, rest)) = error.to_string().split_once("the timeout of ")
            && let Some((_, after)) = rest.split_once(' ')
        {
            let timeout = self.timeout;
            return error.with_message(format!("{before}the timeout of {timeout:?} {after}"));
        }
        error
    }
}

/// Never 0, which the daemon takes for no limit.
pub(crate) fn micros(duration: Duration) -> u64 {
    u64::try_from(duration.as_micros()).map_or(u64::MAX, |micros| micros.max(1))
}
