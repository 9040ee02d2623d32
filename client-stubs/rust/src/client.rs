//! Connecting to the daemon.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use tokio::sync::Semaphore;
use tonic::{Response, Status};

use crate::call_limit::CallKind;
use crate::connection::{Connection, Stub};
use crate::deadline::Deadline;
use crate::default_socket::default_socket;
use crate::session::{Resend, Session};
use crate::session_keeper::SessionKeeper;
use crate::{Error, Model, Reason, Result, v1};

const RECONNECT_WAIT: Duration = Duration::from_secs(10);
/// How many leases results may keep at a time. Beyond that their outputs are copies.
const MOST_LENT: usize = 4;

/// A session with the daemon. Clones share it, and any task may use one.
///
/// The session ends at [`close`](Self::close), or when the client and all that came from it are
/// dropped. It outlives the daemon: see the [crate's documentation](crate#when-the-daemon-restarts).
#[derive(Clone)]
pub struct Client {
    keeper: Arc<SessionKeeper>,
    pub(crate) permits: Arc<Semaphore>,
}

/// How to connect, from [`Client::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    socket: Option<PathBuf>,
    name: Option<String>,
    wait: Option<Duration>,
    reconnect_wait: Duration,
}

impl Client {
    /// Connects to `$TENSORLEASE_SOCKET`, or else to where `tensorlease serve` listens by default.
    pub async fn connect() -> Result<Self> {
        Self::builder().connect().await
    }

    /// Returns a builder, to connect with other settings.
    pub fn builder() -> ClientBuilder {
        ClientBuilder {
            socket: None,
            name: None,
            wait: None,
            reconnect_wait: RECONNECT_WAIT,
        }
    }

    /// A model that Triton has loaded, in the version that Triton picks.
    pub async fn model(&self, name: &str) -> Result<Model> {
        self.model_version(name, "").await
    }

    /// One version of a model.
    pub async fn model_version(&self, name: &str, version: &str) -> Result<Model> {
        let model = Model::new(self.clone(), name, version);
        model.describe().await?;
        Ok(model)
    }

    /// Waits for a model to be ready, or with `None` for Triton. The error says why it is not.
    pub async fn wait_until_ready(&self, model: Option<&str>, wait: Duration) -> Result<()> {
        self.ready(model, Deadline::after(wait)).await
    }

    /// This session's number in `tensorlease status`.
    pub fn session_id(&self) -> u64 {
        self.session().id
    }

    /// The generated gRPC client on this connection, for calls such as `list_models`.
    pub fn stub(&self) -> Stub {
        self.session().connection.stub.clone()
    }

    /// Ends the session for every clone. Its models and leases then fail, but outputs stay
    /// readable.
    pub fn close(&self) {
        self.keeper.close();
    }

    pub(crate) fn session(&self) -> Arc<Session> {
        self.keeper.session()
    }

    /// Waits while there is no daemon, since an idle lease may not survive until the next.
    pub(crate) async fn reach(&self) -> Result<()> {
        loop {
            let session = self.session();
            let outcome = session.reach(session.patience()).await;
            if outcome.is_ok() || Arc::ptr_eq(&session, &self.session()) {
                return outcome;
            }
        }
    }

    /// Returns once the daemon has been away for too long, or the client is closed or revoked.
    pub(crate) async fn outage(&self) -> Error {
        loop {
            let session = self.session();
            let why = session.outage().await;
            if Arc::ptr_eq(&session, &self.session()) {
                return why;
            }
        }
    }

    /// Makes a call that does not depend on a particular session.
    pub(crate) async fn ask<T, F>(&self, deadline: Deadline, send: impl Fn(Stub) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        loop {
            let session = self.session();
            let outcome = session.call(deadline, Resend::Always, &send).await;
            if outcome.is_ok() || Arc::ptr_eq(&session, &self.session()) {
                return outcome;
            }
        }
    }

    async fn ready(&self, model: Option<&str>, wait: Deadline) -> Result<()> {
        let send = |mut stub: Stub| async move {
            let request = v1::ReadyRequest {
                model: model.unwrap_or_default().to_owned(),
                wait_us: wait.micros(),
                ..Default::default()
            };
            stub.ready(request).await
        };
        let session = self.session();
        let _place = session
            .connection
            .calls
            .enter(CallKind::Waiting, "", 0, wait)
            .await?;
        let obstacle = self.ask(wait, send).await?.obstacle;
        obstacle.map_or(Ok(()), |obstacle| Err(obstacle.into()))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let session = self.session();
        (formatter.debug_struct("Client"))
            .field("socket", &session.connection.socket)
            .field("session_id", &session.id)
            .finish_non_exhaustive()
    }
}

impl ClientBuilder {
    /// The daemon's socket, in place of `$TENSORLEASE_SOCKET`.
    pub fn socket(mut self, path: impl Into<PathBuf>) -> Self {
        self.socket = Some(path.into());
        self
    }

    /// The name that `tensorlease status` shows. By default it is the program's.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Waits this long for the daemon and for Triton. By default the daemon must be up, and Triton
    /// need not be.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.wait = Some(wait);
        self
    }

    /// How long a call waits for the next daemon, if this one goes. By default it is 10 seconds.
    pub fn reconnect_wait(mut self, wait: Duration) -> Self {
        self.reconnect_wait = wait;
        self
    }

    /// Opens the session, on the tokio runtime that this runs on.
    pub async fn connect(self) -> Result<Client> {
        let connection = Connection::new(find_socket(self.socket)?, self.reconnect_wait)?;
        let name = self.name.or_else(program_name).unwrap_or_default();
        let wait = self.wait.map(Deadline::after);
        let client = Client {
            keeper: Arc::new(SessionKeeper::start(connection, name, wait).await?),
            permits: Arc::new(Semaphore::new(MOST_LENT)),
        };
        if let Some(wait) = wait {
            client.ready(None, wait).await?;
        }
        Ok(client)
    }
}

fn find_socket(given: Option<PathBuf>) -> Result<String> {
    let from_environment = env::var_os("TENSORLEASE_SOCKET").map(PathBuf::from);
    let mut candidates = given.into_iter().chain(from_environment);
    let path = candidates.find(|path| !path.as_os_str().is_empty());
    let path = path.unwrap_or_else(default_socket);
    let Some(path) = path.to_str() else {
        let message = format!("the socket's path is not UTF-8: {}", path.display());
        return Err(Error::new(Reason::InvalidRequest, message));
    };
    let path = path
        .trim_start_matches("unix://")
        .trim_start_matches("unix:");
    // The program may change directory before it has to reconnect.
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.into());
    Ok(absolute.to_string_lossy().into_owned())
}

fn program_name() -> Option<String> {
    let program = env::args_os().next()?;
    Some(Path::new(&program).file_name()?.to_string_lossy().into())
}
