//! No wrong answer and no hang. Each test has one thread, on which a blocking wait would deadlock.

use std::fs;
use std::pin::pin;
use std::process::Command;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use tensorlease::{
    Client, Layout, Lease, MemoryKind, Model, Options, Outcome, Reason, Result, Tensor, v1,
};
use tokio::sync::{Mutex, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::{Gate, LARGE, add, connect, wait_for_lease_count};

const BRIEF: Duration = Duration::from_millis(20);
const MORE_THAN_A_CONNECTION_ALLOWS: usize = 4500;
const MOST_REQUESTS: u32 = 3072;

/// Keeps the test's daemon under SIGSTOP.
struct Stopped(String);

impl Stopped {
    async fn new(client: &Client) -> Self {
        let stopped = Self(status(client).await.pid.to_string());
        stopped.signal("STOP");
        let state = format!("/proc/{}/stat", stopped.0);
        while !fs::read_to_string(&state).unwrap().contains(") T ") {
            sleep(BRIEF).await;
        }
        stopped
    }

    fn signal(&self, name: &str) {
        let arguments = ["-c", "kill -s $0 $1", name, &self.0];
        let sent = Command::new("sh").args(arguments).status();
        assert!(sent.unwrap().success());
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        self.signal("CONT");
    }
}

async fn status(client: &Client) -> v1::GetStatusResponse {
    let request = v1::GetStatusRequest::default();
    let response = client.stub().get_status(request).await;
    response.unwrap().into_inner()
}

async fn wait_until(client: &Client, holds: impl Fn(&v1::SessionStatus) -> bool) {
    while !holds(&status(client).await.sessions[0]) {
        sleep(BRIEF).await;
    }
}

fn on_gpu() -> Layout {
    let layout = Layout::new().shape("INPUT0", &[2]).shape("OUTPUT0", &[2]);
    layout.memory(MemoryKind::Cuda)
}

async fn write(lease: &mut Lease, bytes: [u8; 2]) -> Result<()> {
    lease.write("INPUT0", &Tensor::new(&[2], &bytes)).await
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn an_output_that_stays_in_its_lease_can_be_fed_back() -> Result<()> {
    let (_, model) = connect("identity_uint8").await?;
    let sent: Vec<_> = (0..=250_u8).cycle().take(LARGE).collect();
    let mut latest = Tensor::new(&[LARGE], &sent);
    for shift in 1..4 {
        let shifted = Tensor::new(&[LARGE - shift], &latest.bytes()[1..]);
        let outputs = model.infer(&[("INPUT0", shifted)]).await?;
        assert!(latest.bytes() == &sent[shift - 1..]);
        latest = outputs["OUTPUT0"].clone();
        assert!(latest.bytes() == &sent[shift..]);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn a_wait_for_readiness_ends_while_the_daemon_is_stopped() -> Result<()> {
    let client = Client::connect().await?;
    let _stopped = Stopped::new(&client).await;
    let waits = async {
        let ready = client.wait_until_ready(None, BRIEF).await;
        assert_eq!(ready.unwrap_err().reason(), Reason::Timeout);
        let connected = Client::builder().wait(BRIEF).connect().await;
        assert_eq!(connected.unwrap_err().reason(), Reason::Timeout);
    };
    timeout(Duration::from_secs(20), waits).await.unwrap();
    Ok(())
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn a_step_that_is_dropped_before_it_is_sent_fails_the_later_ones() -> Result<()> {
    let (plain, (_, model)) = (Options::new(), connect("running_sums").await?);
    let mut sequence = model.sequence();
    let mut context = Context::from_waker(Waker::noop());
    let polled = pin!(add(&mut sequence, 5, &plain)).poll(&mut context);
    assert!(polled.is_pending());
    for _ in 0..2 {
        let refusal = add(&mut sequence, 1, &plain).await.unwrap_err();
        assert_eq!(refusal.reason(), Reason::SequenceStepMissed);
        assert_eq!(refusal.outcome(), Outcome::NotRun);
    }
    sequence.end().await
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn a_dropped_step_that_did_not_run_fails_the_later_ones() -> Result<()> {
    let (gate, (client, model)) = (Gate::new(), connect("running_sums").await?);
    let (mut sequence, plain) = (model.sequence(), Options::new());
    drop(gate.reach(add(&mut sequence, 1, &gate.options())).await);
    tokio::select! {
        _ = add(&mut sequence, 1, &plain) => panic!("it overtook the first step"),
        () = wait_until(&client, |session| session.in_flight == 2) => {}
    }
    wait_until(&client, |session| session.in_flight == 1).await;
    gate.open();
    for _ in 0..2 {
        let refusal = add(&mut sequence, 1, &plain).await.unwrap_err();
        assert_eq!(refusal.reason(), Reason::SequenceStepMissed);
    }
    sequence.end().await?;
    wait_until(&client, |session| session.sequences == 0).await;
    Ok(())
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn a_dropped_step_that_ran_counts() -> Result<()> {
    let (gate, (_, model)) = (Gate::new(), connect("running_sums").await?);
    let mut sequence = model.sequence();
    drop(gate.reach(add(&mut sequence, 1, &gate.options())).await);
    gate.open();
    assert_eq!(add(&mut sequence, 1, &Options::new()).await?, 2);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn the_end_does_not_wait_behind_a_dropped_step() -> Result<()> {
    let (gate, (client, model)) = (Gate::new(), connect("running_sums").await?);
    let mut sequence = model.sequence();
    drop(gate.reach(add(&mut sequence, 1, &gate.options())).await);
    sequence.end().await?;
    gate.open();
    wait_until(&client, |session| session.sequences == 0).await;
    Ok(())
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn aborting_the_task_that_reads_a_stream_stops_the_model() -> Result<()> {
    let (client, model) = connect("repeat").await?;
    let (opened, is_open) = oneshot::channel();
    let reader = tokio::spawn(async move {
        let endless = [("COUNT", Tensor::new(&[1], &[-1_i32]))];
        let mut stream = model.stream(&endless).await.unwrap();
        opened.send(()).unwrap();
        while stream.next().await.is_some() {}
    });
    is_open.await.unwrap();
    assert_eq!(status(&client).await.sessions[0].in_flight, 1);
    reader.abort();
    wait_until(&client, |session| session.in_flight == 0).await;
    Ok(())
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn tasks_that_share_a_lease_never_deadlock() -> Result<()> {
    let (_, model) = connect("identity_uint8").await?;
    let layout = Layout::new().shape("INPUT0", &[2]).shape("OUTPUT0", &[2]);
    let shared = Arc::new(Mutex::new(model.lease(&layout).await?));
    let mut users = JoinSet::<Result<()>>::new();
    for user in 0..4 {
        let shared = Arc::clone(&shared);
        users.spawn(async move {
            for frame in 0..30 {
                let mut lease = shared.lock().await;
                write(&mut lease, [user, frame]).await?;
                if frame % 2 == 0 {
                    let _ = timeout(Duration::ZERO, lease.infer()).await;
                } else {
                    assert_eq!(lease.infer().await?["OUTPUT0"].bytes(), [user, frame]);
                }
            }
            Ok(())
        });
    }
    users.join_all().await.into_iter().collect()
}

/// Begins more sequences than a connection allows calls, while another has the only slot.
async fn crowd(client: &Client, model: &Model) -> JoinSet<Result<i32>> {
    let mut callers = JoinSet::new();
    for _ in 0..MORE_THAN_A_CONNECTION_ALLOWS {
        let mut sequence = model.sequence();
        callers.spawn(async move { add(&mut sequence, 1, &Options::new().last_step()).await });
    }
    wait_until(client, |session| session.in_flight == MOST_REQUESTS).await;
    callers
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn calls_beyond_the_limit_wait_and_starve_no_other() -> Result<()> {
    let (plain, (client, model)) = (Options::new(), connect("one_slot").await?);
    let lease = client.model("bytes_on_gpu").await?.lease(&on_gpu()).await?;
    let mut holder = model.sequence();
    add(&mut holder, 1, &plain).await?;
    let callers = crowd(&client, &model).await;

    let late = add(&mut model.sequence(), 1, &Options::new().timeout(BRIEF)).await;
    assert_eq!(late.unwrap_err().reason(), Reason::Timeout);
    drop(lease);
    wait_for_lease_count(&client, 0).await;
    assert_eq!(add(&mut holder, 2, &plain).await?, 2);
    holder.end().await?;
    for answer in callers.join_all().await {
        assert_eq!(answer?, 1);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn calls_beyond_the_limit_can_all_be_cancelled() -> Result<()> {
    let (client, model) = connect("one_slot").await?;
    let mut holder = model.sequence();
    add(&mut holder, 1, &Options::new()).await?;
    crowd(&client, &model).await.shutdown().await;
    holder.end().await?;
    wait_until(&client, |left| left.in_flight == 0 && left.sequences == 0).await;
    Ok(())
}
