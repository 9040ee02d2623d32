//! What only Rust can get wrong. The repository's `tests/rust_client` runs each of these with a
//! daemon of its own, and a closed gate that holds a request inside the model.

mod promises;

use std::path::PathBuf;
use std::pin::Pin;
use std::time::Duration;
use std::{env, fs, mem};

use tensorlease::{
    Client, DataType, Layout, Lease, MemoryKind, Model, Options, Outcome, Reason, Result, Sequence,
    Tensor, v1,
};
use tokio::time::{sleep, timeout};

/// Enough for a careless library to show itself.
const A_WHILE: Duration = Duration::from_millis(300);
const LARGE: usize = 2 << 20;

type Request<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

struct Gate(PathBuf);

impl Gate {
    fn new() -> Self {
        Self(env::var_os("GATE").expect("$GATE is set").into())
    }

    /// Starts a request, and returns its future once the model has read the inputs.
    async fn hold<'a>(&self, lease: &'a mut Lease) -> Request<'a> {
        let options = self.options();
        let request = async move { drop(lease.infer_with(&options).await) };
        self.reach(request).await
    }

    fn options(&self) -> Options {
        Options::new().parameter("gate", self.0.display().to_string())
    }

    /// Polls a request that has these options until the model has read its inputs.
    async fn reach<F: Future>(&self, request: F) -> Pin<Box<F>> {
        let mut request = Box::pin(request);
        while fs::read(self.0.join("arrivals")).unwrap().is_empty() {
            let answered = timeout(Duration::from_millis(10), &mut request).await;
            assert!(answered.is_err(), "the request never reached the gate");
        }
        request
    }

    fn open(&self) {
        fs::remove_file(self.0.join("closed")).unwrap();
    }
}

async fn connect(model: &str) -> Result<(Client, Model)> {
    let client = Client::connect().await?;
    let model = client.model(model).await?;
    Ok((client, model))
}

/// Takes a running sum one step.
async fn add(sequence: &mut Sequence, value: i32, options: &Options) -> Result<i32> {
    let values = [value];
    let inputs = [("INPUT0", Tensor::new(&[1], &values))];
    Ok(sequence.step_with(&inputs, options).await?["OUTPUT0"].values::<i32>()?[0])
}

/// Asks a step for two answers, and counts those that come.
async fn count_answers(sequence: &mut Sequence, options: &Options) -> Result<usize> {
    let inputs = [("COUNT", Tensor::new(&[1], &[2_i32]))];
    let mut stream = sequence.stream(&inputs, options).await?;
    let mut count = 0;
    while stream.next().await.transpose()?.is_some() {
        count += 1;
    }
    Ok(count)
}

async fn wait_for_lease_count(client: &Client, count: usize) {
    loop {
        let request = v1::GetStatusRequest::default();
        let status = client.stub().get_status(request).await.unwrap();
        if status.get_ref().leases.len() == count {
            return;
        }
        sleep(Duration::from_millis(20)).await;
    }
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn a_forgotten_future_keeps_its_memory_until_it_settles() -> Result<()> {
    let (gate, (_, model)) = (Gate::new(), connect("slow").await?);
    let mut lease = model.lease(&Layout::new()).await?;
    lease.input::<i32>("INPUT0").await?.fill(1);
    mem::forget(gate.hold(&mut lease).await);

    lease.input::<i32>("INPUT0").await?[0] = 2;
    let impatient = Options::new().timeout(A_WHILE);
    let late = lease.infer_with(&impatient).await.unwrap_err();
    assert_eq!(late.reason(), Reason::Timeout);
    assert_eq!(late.outcome(), Outcome::NotRun);
    let shared = fs::read(&lease.info().path).unwrap();
    assert_eq!(shared[0], 1, "an input was changed in flight");

    gate.open();
    let outputs = lease.infer().await?;
    assert_eq!(outputs["OUTPUT0"].values::<i32>()?, [2, 1, 1, 1]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn kept_outputs_hold_few_leases_and_outlive_the_client() -> Result<()> {
    let (client, model) = connect("identity_uint8").await?;
    let mut results = Vec::new();
    for value in 0..7_u8 {
        let bytes = vec![value; LARGE];
        let inputs = [("INPUT0", Tensor::new(&[LARGE], &bytes))];
        results.push((model.infer(&inputs).await?, bytes));
    }
    // Four results, the first request's idle lease, and the one that the last two shared.
    wait_for_lease_count(&client, 6).await;
    client.close();
    for (outputs, sent) in results {
        assert!(outputs["OUTPUT0"].bytes() == sent);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn a_wrong_tensor_is_refused_by_name() -> Result<()> {
    let (_, model) = connect("identity_uint8").await?;
    let cases = [
        (vec![], "is missing"),
        (vec![("INPUT0", Tensor::new(&[1], &[1_f32]))], "got FP32"),
        (
            vec![("INPUT0", Tensor::new(&[9], &[1_u8]))],
            "needs 9 bytes",
        ),
    ];
    for (inputs, words) in cases {
        let error = model.infer(&inputs).await.unwrap_err();
        assert_eq!(error.reason(), Reason::TensorMismatch);
        assert_eq!(error.tensor(), Some("INPUT0"));
        assert!(error.to_string().contains(words), "{error}");
    }

    let mut lease = model.lease(&Layout::new().shape("INPUT0", &[8])).await?;
    assert!(lease.input::<i8>("INPUT0").await.is_err());
    assert!(lease.reshape("INPUT0", &[usize::MAX, 2]).is_err());
    lease.reshape("INPUT0", &[3])?;
    assert_eq!(lease.input::<u8>("INPUT0").await?.len(), 3);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn reshape_advises_a_split_layout_which_takes_any_rows() -> Result<()> {
    let (_, model) = connect("image_sum").await?;
    let layout = |rows| Layout::new().shape("IMAGES", &[rows, 1, 1, 3]);
    let mut full = model.lease(&layout(32)).await?;
    let refusal = full
        .reshape("IMAGES", &[33, 1, 1, 3])
        .unwrap_err()
        .to_string();
    assert!(
        refusal.contains("[33, 1, 1, 3]") && refusal.contains("`split`"),
        "{refusal}"
    );

    let mut lease = model.lease(&layout(33).split()).await?;
    for rows in [33, 0] {
        lease.reshape("IMAGES", &[rows, 1, 1, 3])?;
        lease.input::<u8>("IMAGES").await?.fill(2);
        assert_eq!(lease.infer().await?["SUM"].values::<i64>()?, vec![6; rows]);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn raw_bytes_are_never_seen_as_invalid_bools() -> Result<()> {
    let (_, model) = connect("identity_bool").await?;
    let mut lease = model.lease(&Layout::new().shape("INPUT0", &[2])).await?;
    let raw = Tensor::from_bytes(DataType::Bool, &[2], &[7, 0]);
    lease.write("INPUT0", &raw).await?;
    assert_eq!(lease.input::<bool>("INPUT0").await?, [true, false]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn end_frees_the_id_and_ends_even_a_shared_sequence() -> Result<()> {
    let (plain, (_, model)) = (Options::new(), connect("running_sums").await?);
    for _ in 0..2 {
        let mut sequence = model.sequence_with_id(9);
        assert_eq!(add(&mut sequence, 5, &plain).await?, 5);
        sequence.end().await?;
    }

    add(&mut model.shared_sequence(9, true), 1, &plain).await?;
    model.shared_sequence(9, false).end().await?;
    let refusal = add(&mut model.shared_sequence(9, false), 1, &plain).await;
    assert_eq!(refusal.unwrap_err().reason(), Reason::SequenceNotStarted);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn a_refused_stream_does_not_start_its_sequence() -> Result<()> {
    let (plain, (_, model)) = (Options::new(), connect("repeat_in_sequence").await?);
    let (mut holder, mut rival) = (model.sequence_with_id(7), model.sequence_with_id(7));
    assert_eq!(count_answers(&mut holder, &plain).await?, 2);
    for _ in 0..2 {
        let refusal = count_answers(&mut rival, &plain).await.unwrap_err();
        assert_eq!(refusal.reason(), Reason::SequenceInUse);
    }
    rival.end().await?;
    assert_eq!(count_answers(&mut holder, &plain.last_step()).await?, 2);
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs a daemon"]
async fn the_id_of_a_dropped_sequence_can_be_used_at_once() -> Result<()> {
    let (plain, (_, model)) = (Options::new(), connect("running_sums").await?);
    // A task that is spawned from a worker's own may overtake one spawned just before.
    let reusing = async move {
        for _ in 0..50 {
            let mut sequence = model.sequence_with_id(9);
            assert_eq!(add(&mut sequence, 1, &plain).await?, 1);
            assert_eq!(add(&mut sequence, 1, &plain).await?, 2);
        }
        Ok(())
    };
    tokio::spawn(reusing).await.unwrap()
}

#[tokio::test]
#[ignore = "needs a daemon"]
async fn outputs_can_stay_on_the_gpu() -> Result<()> {
    let (_, model) = connect("bytes_on_gpu").await?;
    let layout = Layout::new().shape("INPUT0", &[3]).shape("OUTPUT0", &[3]);
    let mut lease = model.lease(&layout.memory(MemoryKind::Cuda)).await?;
    assert!(lease.input::<u8>("INPUT0").await.is_err());
    lease
        .write("INPUT0", &Tensor::new(&[2], &[1_u8, 2]))
        .await?;

    let outputs = lease.infer_with(&Options::new().leave_on_gpu()).await?;
    assert_eq!(outputs["OUTPUT0"].shape(), [2]);
    assert!(outputs["OUTPUT0"].bytes().is_empty());
    let (input, output) = (lease.gpu_input("INPUT0"), lease.gpu_output("OUTPUT0"));
    assert_eq!(input.map(|slice| slice.ipc_handle.len()), Some(64));
    assert_eq!(
        output.map(|slice| (slice.offset, slice.byte_size)),
        Some((256, 3))
    );
    Ok(())
}
