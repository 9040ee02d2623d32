//! When a call must be over.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::{Error, Reason, Result};

/// The daemon enforces timeouts, and knows whether the model ran. It gets this long to say so.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    pub const NEVER: Self = Self(None);

    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub fn has_passed(self) -> bool {
        self.0.is_some_and(|end| end <= Instant::now())
    }

    /// What is left, for a request's `timeout_us`.
    pub fn micros(self) -> u64 {
        self.0
            .map_or(0, |end| micros(end.duration_since(Instant::now())))
    }

    /// Bounds a wait in this process.
    pub async fn limit<T>(self, what: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(end) = self.0 else {
            return work.await;
        };
        timeout_at(end, work).await.unwrap_or_else(|_| {
            let message = format!("the timeout passed while waiting for {what}");
            Err(Error::new(Reason::Timeout, message))
        })
    }

    /// Bounds a call that carries this deadline, in case the daemon is frozen.
    pub async fn back_up<T>(self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let later = Self(self.0.and_then(|end| end.checked_add(GRACE)));
        let answer = later.limit("the daemon to answer", async { Ok(call.await) });
        answer.await.map_err(Error::after_sending)?
    }
}

/// Never 0, which the daemon takes for no limit.
pub(crate) fn micros(duration: Duration) -> u64 {
    u64::try_from(duration.as_micros()).map_or(u64::MAX, |micros| micros.max(1))
}
