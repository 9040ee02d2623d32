//! The `error` of a reply.

use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, Failure>;

pub struct Failure(pub Value);

impl Failure {
    /// One that is not the library's.
    pub fn own(reason: &str, message: &str) -> Self {
        Self(json!({"reason": reason, "message": message}))
    }
}

impl From<tensorlease::Error> for Failure {
    fn from(error: tensorlease::Error) -> Self {
        Self(json!({
            "reason": error.reason().as_str_name().trim_start_matches("REASON_"),
            "outcome": error.outcome().as_str_name().trim_start_matches("OUTCOME_"),
            "retryable": error.is_retryable(),
            "message": error.to_string(),
        }))
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::own("OTHER", &error.to_string())
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        Self::own("OTHER", &error.to_string())
    }
}
