//! Keeps a session open across restarts of the daemon.
//!
//! Each new daemon is asked to resume the session. If it does not know it, another is opened.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio::time::{interval, sleep};
use tonic::Streaming;

use crate::connection::{Connection, RETRY_PAUSE, lock};
use crate::deadline::Deadline;
use crate::session::{Session, State};
use crate::v1::open_session_response::Event;
use crate::{Error, Reason, Result, v1};

/// How long a daemon may take to open a session, as when systemd starts it on demand.
const OPEN_WAIT: Duration = Duration::from_secs(30);
const TIDYING_PERIOD: Duration = Duration::from_secs(1);

type Events = Streaming<v1::OpenSessionResponse>;
type Latest = Arc<Mutex<Arc<Session>>>;

/// The session ends when this is dropped.
pub(crate) struct SessionKeeper {
    latest: Latest,
    task: AbortHandle,
}

impl SessionKeeper {
    /// With `wait`, it tries until then. Otherwise it tries once.
    pub async fn start(
        connection: Connection,
        name: String,
        wait: Option<Deadline>,
    ) -> Result<Self> {
        let (opened, events) = loop {
            let opening = open(&connection, &name, None);
            match wait.unwrap_or(Deadline::NEVER).back_up(opening).await {
                Err(error) if error.is_retryable() && wait.is_some_and(|end| !end.has_passed()) => {
                    sleep(RETRY_PAUSE).await;
                }
                outcome => break outcome.map_err(Error::before_sending)?,
            }
        };
        let latest = Arc::new(Mutex::new(Session::new(connection, opened)));
        let task =
            tokio::spawn(keep(CloseOnDrop(Arc::clone(&latest)), name, events)).abort_handle();
        Ok(Self { latest, task })
    }

    pub fn session(&self) -> Arc<Session> {
        Arc::clone(&lock(&self.latest))
    }

    pub fn close(&self) {
        self.session().enter(closed());
        self.task.abort();
    }
}

impl Drop for SessionKeeper {
    fn drop(&mut self) {
        self.close();
    }
}

/// Ends the session when the task is dropped, which also happens when its runtime shuts down.
struct CloseOnDrop(Latest);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        lock(&self.0).enter(closed());
    }
}

async fn keep(latest: CloseOnDrop, name: String, mut events: Events) {
    loop {
        let session = Arc::clone(&lock(&latest.0));
        let why = listen(&session, events).await;
        match reopen(&latest.0, &session, &name, why).await {
            Ok(next) => events = next,
            Err(revoked) => return session.enter(State::Ended(revoked)),
        }
    }
}

async fn open(
    connection: &Connection,
    name: &str,
    resume: Option<(&str, v1::Holdings)>,
) -> Result<(v1::SessionOpened, Events)> {
    let (token, keep) = resume.unzip();
    let request = v1::OpenSessionRequest {
        name: name.to_owned(),
        resume: token.unwrap_or_default().to_owned(),
        keep,
    };
    let opening = async {
        let response = connection.stub.clone().open_session(request).await;
        let mut events = response
            .map_err(|why| connection.explain(&why))?
            .into_inner();
        match next_event(connection, &mut events).await? {
            Some(Event::Opened(opened)) => Ok((opened, events)),
            _ => Err(connection.gone()),
        }
    };
    let what = format!("the daemon at {}", connection.socket);
    Deadline::after(OPEN_WAIT).limit(&what, opening).await
}

async fn next_event(connection: &Connection, events: &mut Events) -> Result<Option<Event>> {
    let message = events
        .message()
        .await
        .map_err(|why| connection.explain(&why))?;
    Ok(message.ok_or_else(|| connection.gone())?.event)
}

/// Serves the session's events, and returns why they stopped.
async fn listen(session: &Arc<Session>, mut events: Events) -> Error {
    let mut tidying = interval(TIDYING_PERIOD);
    loop {
        let event = tokio::select! {
            event = next_event(&session.connection, &mut events) => event,
            _ = tidying.tick() => Ok(None),
        };
        let mut cache = lock(&session.cache);
        match event {
            Err(why) => return why,
            Ok(Some(Event::Trim(_))) => cache.note_shortage(),
            Ok(Some(Event::LeasesLost(lost))) => {
                cache.lose(&lost.lease_ids, &lost.error.unwrap_or_default().into());
            }
            Ok(_) => {}
        }
        session.release(cache.surplus());
    }
}

/// Waits for the next daemon. It fails only if the session was revoked.
async fn reopen(latest: &Latest, old: &Arc<Session>, name: &str, mut why: Error) -> Result<Events> {
    let mut may_resume = true;
    loop {
        match why.reason() {
            Reason::Revoked => return Err(why),
            Reason::SessionUnknown => may_resume = false,
            _ => {
                let message = format!("no daemon has taken the place of the last one: {why}");
                old.enter(State::Away(Error::new(Reason::DaemonUnavailable, message)));
                sleep(RETRY_PAUSE).await;
            }
        }
        let resume = may_resume.then(|| (old.token.as_str(), old.holdings()));
        match open(&old.connection, name, resume).await {
            Err(error) => why = error,
            Ok((opened, events)) if opened.session == old.token => {
                let mut lost = lock(&old.cache).ids();
                lost.retain(|id| !opened.lease_ids.contains(id));
                lock(&old.cache).lose(&lost, &not_adopted());
                old.enter(State::Open);
                return Ok(events);
            }
            Ok((opened, events)) => {
                let mut latest = lock(latest);
                old.check()?;
                *latest = Session::new(old.connection.clone(), opened);
                old.enter(State::Ended(not_adopted()));
                return Ok(events);
            }
        }
    }
}

fn closed() -> State {
    State::Ended(Error::new(Reason::SessionUnknown, "the client is closed"))
}

fn not_adopted() -> Error {
    let message = "this lease did not survive a restart of the daemon. Drop it and lease anew.";
    Error::new(Reason::LeaseLost, message)
}
