//! The commands, by the kind of object that they are on.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, from_value, json};
use tensorlease::{Client, Lease, Model, Pool, PooledLease, Sequence, SequenceId, Stream};
use tokio::sync::{Mutex, RwLock};
use tokio::task::JoinSet;

use crate::failure::{Failure, Result};
use crate::json::{self, millis, text};

type Kept = Arc<RwLock<Object>>;

enum Object {
    Client(Client),
    Model(Model),
    Pool(Pool),
    Lease(Lease),
    Pooled(PooledLease),
    Sequence(Sequence),
    /// The library waits for a stream's first answer, which the command must not.
    Opening(JoinSet<Result<Stream>>),
    Stream(Stream),
    /// A slice cannot be kept apart from its lease, so this is a lease and the name of an input.
    View(Kept, String),
    Dropped,
}

enum Done {
    Reply(Value),
    Made(Box<Object>),
}

impl From<Object> for Done {
    fn from(object: Object) -> Self {
        Self::Made(Box::new(object))
    }
}

#[derive(Default)]
pub struct Objects(Mutex<HashMap<String, Kept>>);

impl Objects {
    pub async fn run(&self, command: &Value) -> Result<Value> {
        let target = self.0.lock().await.get(text(&command["on"])).cloned();
        let lease = self.0.lock().await.get(text(&command["lease"])).cloned();
        if let (Some(sequence), Some(lease)) = (&target, &lease) {
            return step_in(sequence, lease, command).await;
        }
        let done = match target {
            Some(target) if command["times"].is_u64() => repeat(&target, command).await?,
            Some(target) => dispatch(&target, command).await?,
            None => Object::Client(connect(command).await?).into(),
        };
        match done {
            Done::Reply(reply) => Ok(reply),
            Done::Made(object) => {
                let name = text(&command["as"]).to_owned();
                (self.0.lock().await).insert(name, Arc::new(RwLock::new(*object)));
                Ok(json!({}))
            }
        }
    }
}

async fn connect(command: &Value) -> Result<Client> {
    let mut builder = Client::builder();
    if let Some(socket) = command["socket"].as_str() {
        builder = builder.socket(socket);
    }
    if let Some(name) = command["name"].as_str() {
        builder = builder.name(name);
    }
    if let Some(wait) = millis(&command["wait_ms"]) {
        builder = builder.wait(wait);
    }
    Ok(builder.connect().await?)
}

/// Runs a command `times` times at once. The steps of a sequence take turns, by its lock.
async fn repeat(target: &Kept, command: &Value) -> Result<Done> {
    let mut calls = JoinSet::new();
    for _ in 0..from_value::<usize>(command["times"].clone())? {
        let (target, command) = (Arc::clone(target), command.clone());
        calls.spawn(async move {
            match dispatch(&target, &command).await {
                Ok(Done::Reply(reply)) => reply,
                Ok(Done::Made(_)) => json!({}),
                Err(failure) => json!({"error": failure.0}),
            }
        });
    }
    Ok(Done::Reply(json!({"results": calls.join_all().await})))
}

async fn dispatch(target: &Kept, command: &Value) -> Result<Done> {
    let name = text(&command["name"]);
    if command["op"] == "view" {
        return Ok(Object::View(Arc::clone(target), name.to_owned()).into());
    }
    match &*target.read().await {
        Object::Client(client) => return on_client(client, command).await,
        Object::Model(model) => return on_model(model, command).await,
        Object::Pool(pool) if command["op"] == "acquire" => return acquire(pool, command).await,
        Object::View(lease, name) => return peek(lease, name).await,
        _ => {}
    }
    let mut object = target.write().await;
    if command["op"] == "close" || command["op"] == "end" {
        if let Object::Sequence(sequence) = std::mem::replace(&mut *object, Object::Dropped)
            && command["op"] == "end"
        {
            sequence.end().await?;
        }
        return Ok(Done::Reply(json!({})));
    }
    if let Object::Opening(opening) = &mut *object {
        let opened = std::mem::take(opening).join_all().await.pop();
        *object = opened.transpose()?.map_or(Object::Dropped, Object::Stream);
    }
    Ok(Done::Reply(match &mut *object {
        Object::Sequence(sequence) => {
            let (inputs, options) = (json::inputs(command)?, json::options(command));
            json::result(&sequence.step_with(&inputs, &options).await?)?
        }
        Object::Stream(stream) => match stream.next().await {
            Some(part) => json::result(&part?)?,
            None => json!({"done": true}),
        },
        other => on_lease(as_lease(other)?, command).await?,
    }))
}

async fn on_client(client: &Client, command: &Value) -> Result<Done> {
    if command["op"] == "close" {
        client.close();
        return Ok(Done::Reply(json!({})));
    }
    let model = client.model_version(text(&command["name"]), text(&command["version"]));
    Ok(Object::Model(model.await?).into())
}

async fn on_model(model: &Model, command: &Value) -> Result<Done> {
    let (inputs, options) = (json::inputs(command)?, json::options(command));
    let layout = json::layout(command)?;
    Ok(match text(&command["op"]) {
        "describe" => Done::Reply(json::description(&model.describe().await?)),
        "infer" => Done::Reply(json::result(&model.infer_with(&inputs, &options).await?)?),
        "lease" => Object::Lease(model.lease(&layout).await?).into(),
        "pool" => {
            let size = from_value(command["size"].clone())?;
            Object::Pool(model.pool(size, &layout).await?).into()
        }
        "stream" => {
            let (model, command, mut opening) = (model.clone(), command.clone(), JoinSet::new());
            opening.spawn(async move {
                Ok(model
                    .stream_with(&json::inputs(&command)?, &options)
                    .await?)
            });
            Object::Opening(opening).into()
        }
        "sequence" => Object::Sequence(sequence(model, command)).into(),
        unknown => return Err(Failure::own("OTHER", unknown)),
    })
}

fn sequence(model: &Model, command: &Value) -> Sequence {
    let given = &command["sequence_id"];
    let number = given.as_u64().map(SequenceId::from);
    match number.or_else(|| given.as_str().map(SequenceId::from)) {
        Some(id) if command["shared"] == true => {
            model.shared_sequence(id, command["start"] != false)
        }
        Some(id) => model.sequence_with_id(id),
        None => model.sequence(),
    }
}

async fn step_in(sequence: &Kept, lease: &Kept, command: &Value) -> Result<Value> {
    let (mut sequence, mut lease) = (sequence.write().await, lease.write().await);
    let Object::Sequence(sequence) = &mut *sequence else {
        return Err(Failure::own("CLOSED", "it has been dropped"));
    };
    let options = json::options(command);
    json::result(&sequence.step_in(as_lease(&mut lease)?, &options).await?)
}

async fn acquire(pool: &Pool, command: &Value) -> Result<Done> {
    let timeout = millis(&command["timeout_ms"]).unwrap_or(Duration::MAX);
    match tokio::time::timeout(timeout, pool.acquire()).await {
        Ok(lease) => Ok(Object::Pooled(lease?).into()),
        Err(elapsed) => Err(Failure::own("TIMEOUT", &elapsed.to_string())),
    }
}

async fn on_lease(lease: &mut Lease, command: &Value) -> Result<Value> {
    match text(&command["op"]) {
        "write" => {
            for (name, tensor) in json::inputs(command)? {
                lease.write(name, &tensor).await?;
            }
            Ok(json!({}))
        }
        "run" => json::result(&lease.infer_with(&json::options(command)).await?),
        "gpu_handle" => {
            let mut handle = String::new();
            for byte in &lease.info().cuda_ipc_handle {
                let _ = write!(handle, "{byte:02x}");
            }
            Ok(json!({"handle": handle, "device": lease.info().device}))
        }
        unknown => Err(Failure::own("OTHER", unknown)),
    }
}

async fn peek(lease: &Kept, name: &str) -> Result<Done> {
    let mut lease = lease.write().await;
    let values = as_lease(&mut lease)?.input::<i32>(name).await?;
    Ok(Done::Reply(json!({"values": values})))
}

fn as_lease(object: &mut Object) -> Result<&mut Lease> {
    match object {
        Object::Lease(lease) => Ok(lease),
        Object::Pooled(lease) => Ok(lease),
        _ => Err(Failure::own("CLOSED", "it has been dropped")),
    }
}
