//! Turns the conformance suite's commands into calls of the Rust client.

mod commands;
mod failure;
mod json;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::oneshot;

use commands::Objects;
use failure::Failure;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = tokio::runtime::Runtime::new()?;
    let objects = Arc::new(Objects::default());
    let mut cancellers: HashMap<Value, oneshot::Sender<()>> = HashMap::new();
    for line in std::io::stdin().lines() {
        let command: Value = serde_json::from_str(&line?)?;
        if command["op"] == "cancel" {
            cancellers.remove(&command["target"]);
            reply(&command, Ok(json!({})));
            continue;
        }
        let (canceller, cancellation) = oneshot::channel();
        cancellers.insert(command["id"].clone(), canceller);
        let objects = Arc::clone(&objects);
        runtime.spawn(async move {
            let outcome = tokio::select! {
                outcome = objects.run(&command) => outcome,
                _ = cancellation => Err(Failure::own("CANCELLED", "the future was dropped")),
            };
            reply(&command, outcome);
        });
    }
    runtime.shutdown_background();
    Ok(())
}

fn reply(command: &Value, outcome: Result<Value, Failure>) {
    let mut reply = outcome.unwrap_or_else(|failure| json!({"error": failure.0}));
    reply["id"] = command["id"].clone();
    println!("{reply}");
}
