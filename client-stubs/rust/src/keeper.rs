//! Keeps a client in session, through one daemon after another.
//!
//! Each new daemon is asked to resume the session. If it does not know it, another is opened.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio::time::{interval, sleep};
use tonic::Streaming;

use crate::daemon::{Daemon, PAUSE, lock};
use crate::deadline::Deadline;
use crate::session::{Session, State};
use crate::v1::open_session_response::Event;
use crate::{Error, Reason, Result, v1};

/// How long a daemon may take to open a session, as when systemd starts it on demand.
const OPENING: Duration = Duration::from_secs(30);
/// Time for a task to take up a lease that the last daemon granted it just before going.
const STRAY_GRACE: Duration = Duration::from_secs(1);
const TIDYING_PERIOD: Duration = Duration::from_secs(1);

type Events = Streaming<v1::OpenSessionResponse>;
type Latest = Arc<Mutex<Arc<Session>>>;

/// The session ends when this is dropped.
pub(crate) struct Keeper {
    latest: Latest,
    task: AbortHandle,
}

impl Keeper {
    /// With `wait`, it tries until then. Otherwise it tries once.
    pub async fn start(daemon: Daemon, name: String, wait: Option<Deadline>) -> Result<Self> {
        let (opened, events) = loop {
            let opening = open(&daemon, &name, "");
            match wait.unwrap_or(Deadline::NEVER).back_up(opening).await {
                Err(error) if error.is_retryable() && wait.is_some_and(|end| !end.has_passed()) => {
                    sleep(PAUSE).await;
                }
                outcome => break outcome.map_err(Error::before_sending)?,
            }
        };
        let latest = Arc::new(Mutex::new(Session::new(daemon, opened)));
        let task = tokio::spawn(keep(Watch(Arc::clone(&latest)), name, events)).abort_handle();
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

impl Drop for Keeper {
    fn drop(&mut self) {
        self.close();
    }
}

/// Ends the latest session when the task goes, as it also does with its runtime.
struct Watch(Latest);

impl Drop for Watch {
    fn drop(&mut self) {
        lock(&self.0).enter(closed());
    }
}

async fn keep(watch: Watch, name: String, mut events: Events) {
    loop {
        let session = Arc::clone(&lock(&watch.0));
        let why = listen(&session, events).await;
        match reopen(&watch.0, &session, &name, why).await {
            Ok(next) => events = next,
            Err(revoked) => return session.enter(State::Ended(revoked)),
        }
    }
}

async fn open(daemon: &Daemon, name: &str, resume: &str) -> Result<(v1::SessionOpened, Events)> {
    let request = v1::OpenSessionRequest {
        name: name.to_owned(),
        resume: resume.to_owned(),
        keep: None,
    };
    let opening = async {
        let response = daemon.stub.clone().open_session(request).await;
        let mut events = response.map_err(|why| daemon.explain(&why))?.into_inner();
        match next_event(daemon, &mut events).await? {
            Some(Event::Opened(opened)) => Ok((opened, events)),
            _ => Err(daemon.gone()),
        }
    };
    let what = format!("the daemon at {}", daemon.socket);
    Deadline::after(Some(OPENING)).limit(&what, opening).await
}

async fn next_event(daemon: &Daemon, events: &mut Events) -> Result<Option<Event>> {
    let message = events.message().await.map_err(|why| daemon.explain(&why))?;
    Ok(message.ok_or_else(|| daemon.gone())?.event)
}

/// Serves the session's events, and returns why they stopped.
async fn listen(session: &Arc<Session>, mut events: Events) -> Error {
    let mut tidying = interval(TIDYING_PERIOD);
    loop {
        let event = tokio::select! {
            event = next_event(&session.daemon, &mut events) => event,
            _ = tidying.tick() => Ok(None),
        };
        let mut stock = lock(&session.stock);
        match event {
            Err(why) => return why,
            Ok(Some(Event::Trim(_))) => stock.note_shortage(),
            Ok(Some(Event::LeasesLost(lost))) => {
                stock.lose(&lost.lease_ids, &lost.error.unwrap_or_default().into());
            }
            Ok(_) => {}
        }
        session.release(stock.surplus());
    }
}

/// Waits for the next daemon. It fails only if the session was revoked.
async fn reopen(latest: &Latest, old: &Arc<Session>, name: &str, mut why: Error) -> Result<Events> {
    let held = lock(&old.stock).ids();
    let mut resume = old.token.as_str();
    loop {
        match why.reason() {
            Reason::Revoked => return Err(why),
            Reason::SessionUnknown => resume = "",
            _ => {
                let message = format!("no daemon has taken the place of the last one: {why}");
                old.enter(State::Away(Error::new(Reason::DaemonUnavailable, message)));
                sleep(PAUSE).await;
            }
        }
        match open(&old.daemon, name, resume).await {
            Err(error) => why = error,
            Ok((opened, events)) if opened.session == old.token => {
                reconcile(old, held, opened.lease_ids);
                return Ok(events);
            }
            Ok((opened, events)) => {
                let mut latest = lock(latest);
                old.check()?;
                *latest = Session::new(old.daemon.clone(), opened);
                old.enter(State::Ended(not_adopted()));
                return Ok(events);
            }
        }
    }
}

/// Squares the leases that we held with those that the new daemon has.
fn reconcile(session: &Arc<Session>, mut held: Vec<u64>, mut surviving: Vec<u64>) {
    held.retain(|id| !surviving.contains(id));
    lock(&session.stock).lose(&held, &not_adopted());
    session.enter(State::Open);

    // Those that we do not know had their reply or their Release lost.
    let session = Arc::clone(session);
    tokio::spawn(async move {
        sleep(STRAY_GRACE).await;
        let known = lock(&session.stock).ids();
        surviving.retain(|id| !known.contains(id));
        session.release(surviving);
    });
}

fn closed() -> State {
    State::Ended(Error::new(Reason::SessionUnknown, "the client is closed"))
}

fn not_adopted() -> Error {
    let message = "this lease did not survive a restart of the daemon. Drop it and lease anew.";
    Error::new(Reason::LeaseLost, message)
}
