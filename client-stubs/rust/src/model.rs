//! A model, and the ways to run it.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use prost::Message;

use crate::call_limit::CallKind;
use crate::custody::Custody;
use crate::daemon::{Stub, lock};
use crate::deadline::Deadline;
use crate::draft::Draft;
use crate::flight::Flight;
use crate::region::Region;
use crate::sequence::counted;
use crate::session::{Resend, Session};
use crate::stock::size_class;
use crate::tensor::{Data, shape_to_wire};
use crate::{
    Client, DataType, Error, Layout, Lease, ModelInfo, Options, Outcome, Outputs, Pool, Reason,
    Result, Sequence, SequenceId, Stream, Tensor, v1,
};

/// About where a warm lease becomes faster than bytes in the request.
const MOST_INLINE_BYTES: u64 = 1024;
/// A caller who finds a lease unfit sends nothing, so no error would tell of a reload.
const PLAN_LIFE: Duration = Duration::from_secs(1);
const MOST_PLANS: usize = 1024;

/// Inputs with their names.
pub type Inputs<'a> = [(&'a str, Tensor<'a>)];

/// Layouts that the daemon worked out, and when, by the encoding of what was asked.
type Plans = HashMap<Vec<u8>, (Arc<v1::Layout>, Instant)>;

/// A model in Triton, from [`Client::model`]. Clones are cheap, and any task may use one.
#[derive(Clone)]
pub struct Model {
    pub(crate) client: Client,
    name: Arc<str>,
    version: Arc<str>,
    plans: Arc<Mutex<Plans>>,
}

impl Model {
    pub(crate) fn new(client: Client, name: &str, version: &str) -> Self {
        Self {
            client,
            name: name.into(),
            version: version.into(),
            plans: Arc::default(),
        }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its version, or nothing if Triton picks.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// Its tensors and traits, as they are now.
    pub async fn describe(&self) -> Result<ModelInfo> {
        self.describe_by(Deadline::NEVER).await
    }

    /// Runs the model once. Large inputs are copied into a lease that the client keeps warm.
    ///
    /// Dropping the future cancels the request.
    pub async fn infer(&self, inputs: &Inputs<'_>) -> Result<Outputs<'static>> {
        self.infer_with(inputs, &Options::new()).await
    }

    /// As [`infer`](Self::infer), with options.
    pub async fn infer_with(
        &self,
        inputs: &Inputs<'_>,
        options: &Options,
    ) -> Result<Outputs<'static>> {
        let deadline = options.deadline();
        self.afresh(deadline, |session| async move {
            let (draft, mut custody) = self.stage(&session, inputs, options, deadline).await?;
            let request = draft.request(self.name(), self.version(), options);
            let kind = CallKind::Request;
            let flight = Flight::new(&session, kind, request, custody.as_mut(), deadline).await?;
            let mut answer = counted(options, &session, flight.number(), flight.infer()).await?;
            if let Some(custody) = &mut custody {
                let region = custody.take().await.map_err(Error::after_sending)?;
                answer.regions.push(region);
            }
            Ok(Outputs::new(answer, &self.client.permits, |_| Data::NONE))
        })
        .await
    }

    /// Runs a decoupled model, which answers any number of times.
    ///
    /// It waits for the first answer, so a request that is refused fails here.
    pub async fn stream(&self, inputs: &Inputs<'_>) -> Result<Stream> {
        self.stream_with(inputs, &Options::new()).await
    }

    /// As [`stream`](Self::stream), with options. A timeout is for the whole stream.
    pub async fn stream_with(&self, inputs: &Inputs<'_>, options: &Options) -> Result<Stream> {
        let deadline = options.deadline();
        self.afresh(deadline, |session| async move {
            let (draft, mut custody) = self.stage(&session, inputs, options, deadline).await?;
            // No output has a slice, so a reload of the model does no harm.
            let request = v1::InferRequest {
                outputs: options.request.outputs.clone(),
                model_revision: 0,
                ..draft.request(self.name(), self.version(), options)
            };
            let kind = CallKind::Stream;
            let flight = Flight::new(&session, kind, request, custody.as_mut(), deadline).await?;
            let number = flight.number();
            let opening = Stream::open(self.client.clone(), flight);
            counted(options, &session, number, opening).await
        })
        .await
    }

    /// Leases memory for the largest request that will be made, to fill and run in place.
    pub async fn lease(&self, layout: &Layout) -> Result<Lease> {
        let never = Deadline::NEVER;
        self.afresh(never, |session| async move {
            let plan = self.plan(&session, layout.spec.clone(), never).await?;
            let region = Region::obtain(&session, &plan.parts[0], layout.wait_us, never).await?;
            let mut lease = Lease::new(self.clone(), plan, region);
            lease.zero().await?;
            Ok(lease)
        })
        .await
    }

    /// Leases `size` layouts, for concurrent callers to take turns with.
    pub async fn pool(&self, size: usize, layout: &Layout) -> Result<Pool> {
        Pool::new(self, size, layout).await
    }

    /// Begins a sequence of requests to a stateful model. The daemon picks its id.
    pub fn sequence(&self) -> Sequence {
        Sequence::new(self.clone(), SequenceId::unique())
    }

    /// Begins a sequence with an id of the caller's: a number or a string.
    pub fn sequence_with_id(&self, id: impl Into<SequenceId>) -> Sequence {
        Sequence::new(self.clone(), id.into())
    }

    pub(crate) fn forget_plans(&self) {
        lock(&self.plans).clear();
    }

    /// Whether a reload has outdated a lease. If that cannot be found out, its request will tell.
    pub(crate) async fn has_outgrown(&self, lease: &Lease, layout: &Layout) -> bool {
        let (session, spec) = (&lease.custody.session, layout.spec.clone());
        match self.plan(session, spec, Deadline::NEVER).await {
            Ok(latest) => latest.model_revision != lease.draft.layout.model_revision,
            Err(error) => is_sign_of_staleness(&error),
        }
    }

    async fn describe_by(&self, deadline: Deadline) -> Result<ModelInfo> {
        let send = |mut stub: Stub| async move {
            let request = v1::DescribeModelRequest {
                model: self.name().to_owned(),
                version: self.version().to_owned(),
                timeout_us: deadline.micros(),
            };
            stub.describe_model(request).await
        };
        let response = self.client.ask(deadline, send).await?;
        Ok(response.model.unwrap_or_default())
    }

    /// Makes an attempt, and a second if a remembered layout, lease or session may be to blame.
    async fn afresh<T, F>(
        &self,
        deadline: Deadline,
        attempt: impl Fn(Arc<Session>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        match attempt(self.client.session()).await {
            Err(error) if error.outcome() == Outcome::NotRun && is_sign_of_staleness(&error) => {}
            outcome => return outcome,
        }
        self.forget_plans();
        // This makes the daemon look at the model now, which planning does not.
        self.describe_by(deadline).await?;
        attempt(self.client.session()).await
    }

    /// Lays the inputs out, in a lease unless the whole request is tiny.
    async fn stage(
        &self,
        session: &Arc<Session>,
        inputs: &Inputs<'_>,
        options: &Options,
        deadline: Deadline,
    ) -> Result<(Draft, Option<Custody>)> {
        let outputs = options.request.outputs.iter();
        let spec = v1::LayoutSpec {
            tensors: inputs.iter().map(bound_of).collect(),
            outputs: outputs.map(|output| output.name.clone()).collect(),
            ..Default::default()
        };
        let plan = self.plan(session, spec, deadline).await;
        let plan = plan.map_err(|error| self.explain(error, inputs))?;
        let mut names = plan.inputs.iter().map(|room| room.name.as_str());
        let absent = names
            .find(|name| !is_given(inputs, name))
            .map(str::to_owned);

        let part = &plan.parts[0];
        let mut region = None;
        if part.byte_size > MOST_INLINE_BYTES {
            let obtained = Region::obtain(session, part, 0, deadline).await?;
            region.insert(obtained).mark_used(part);
        }
        let mut draft = Draft::new(plan, region.as_ref().map(|region| region.info.id));
        let mut map = region.as_mut().and_then(|region| region.map.as_mut());
        for (name, tensor) in inputs {
            if let (Some(range), Some(map)) = (draft.put(name, tensor)?, &mut map) {
                map[range].copy_from_slice(tensor.bytes());
            }
        }
        match absent {
            Some(name) => Err(self.missing(&name)),
            None => Ok((draft, region.map(Custody::new))),
        }
    }

    async fn plan(
        &self,
        session: &Session,
        mut spec: v1::LayoutSpec,
        deadline: Deadline,
    ) -> Result<Arc<v1::Layout>> {
        let key = spec.encode_to_vec();
        if let Some((plan, made)) = lock(&self.plans).get(&key)
            && made.elapsed() < PLAN_LIFE
        {
            return Ok(Arc::clone(plan));
        }
        self.name().clone_into(&mut spec.model);
        self.version().clone_into(&mut spec.version);
        let send = |mut stub: Stub| {
            let request = v1::PlanLayoutRequest {
                layout: Some(spec.clone()),
                timeout_us: deadline.micros(),
            };
            async move { stub.plan_layout(request).await }
        };
        let response = session.call(deadline, Resend::Always, send).await?;
        let plan = Arc::new(response.layout.unwrap_or_default());
        let mut plans = lock(&self.plans);
        if plans.len() >= MOST_PLANS {
            plans.clear();
        }
        plans.insert(key, (Arc::clone(&plan), Instant::now()));
        Ok(plan)
    }

    /// Of an input that was left out, the daemon can only say that its shape is open.
    fn explain(&self, error: Error, inputs: &Inputs<'_>) -> Error {
        match (error.reason(), error.tensor()) {
            (Reason::TensorMismatch, Some(name)) if !is_given(inputs, name) => self.missing(name),
            _ => error,
        }
    }

    fn missing(&self, name: &str) -> Error {
        let fault = format!("is missing: model {:?} requires it", self.name);
        Error::mismatch(name, fault)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Model"))
            .field("name", &self.name)
            .field("version", &self.version)
            .finish_non_exhaustive()
    }
}

fn is_sign_of_staleness(error: &Error) -> bool {
    use Reason::{LeaseLost, ModelChanged, TensorMismatch, TensorUnknown};
    matches!(
        error.reason(),
        LeaseLost | ModelChanged | TensorMismatch | TensorUnknown
    )
}

fn is_given(inputs: &Inputs<'_>, name: &str) -> bool {
    inputs.iter().any(|(given, _)| *given == name)
}

fn bound_of((name, tensor): &(&str, Tensor<'_>)) -> v1::TensorBound {
    // The room for strings is rounded up, so that texts of many lengths share a few layouts.
    let length = tensor.bytes().len() as u64;
    let byte_size = match tensor.datatype() {
        DataType::Bytes if length > MOST_INLINE_BYTES => size_class(length),
        _ => 0,
    };
    v1::TensorBound {
        name: (*name).to_owned(),
        shape: shape_to_wire(tensor.shape()),
        byte_size,
        ..Default::default()
    }
}
