//! A model, and the ways to run it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::call_limit::CallKind;
use crate::connection::Stub;
use crate::deadline::Deadline;
use crate::lease_plan::LeasePlans;
use crate::pending_request::PendingRequest;
use crate::region::Region;
use crate::request_builder::RequestBuilder;
use crate::session::Session;
use crate::tensor::Data;
use crate::{
    Client, Error, Layout, Lease, ModelInfo, Options, Outcome, Outputs, Pool, Reason, Result,
    Sequence, SequenceId, Stream, Tensor, v1,
};

/// Inputs with their names.
pub type Inputs<'a> = [(&'a str, Tensor<'a>)];

/// A model in Triton, from [`Client::model`]. Clones are cheap, and any task may use one.
#[derive(Clone)]
pub struct Model {
    pub(crate) client: Client,
    name: Arc<str>,
    version: Arc<str>,
    pub(crate) plans: Arc<LeasePlans>,
    /// The bytes that recent replies wanted.
    output_room: Arc<AtomicU64>,
}

impl Model {
    pub(crate) fn new(client: Client, name: &str, version: &str) -> Self {
        Self {
            client,
            name: name.into(),
            version: version.into(),
            plans: Arc::default(),
            output_room: Arc::default(),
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

    /// Asks for the model's current inputs, outputs and properties.
    pub async fn describe(&self) -> Result<ModelInfo> {
        let send = |mut stub: Stub| async move {
            let request = v1::DescribeModelRequest {
                model: self.name().to_owned(),
                version: self.version().to_owned(),
                timeout_us: 0,
            };
            stub.describe_model(request).await
        };
        let response = self.client.ask(Deadline::NEVER, send).await?;
        Ok(response.model.unwrap_or_default())
    }

    /// Runs the model once. Large inputs are copied to a cached lease.
    ///
    /// If there is no room for that, inputs of up to 63 MiB go in the request, and larger ones wait
    /// for the leases of this client's earlier requests.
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
        self.with_session(|session| self.infer_in(session, inputs, options, deadline))
            .await
    }

    pub(crate) async fn infer_in(
        &self,
        session: Arc<Session>,
        inputs: &Inputs<'_>,
        options: &Options,
        deadline: Deadline,
    ) -> Result<Outputs<'static>> {
        let (request, room) = (
            self.request(options),
            self.output_room.load(Ordering::Relaxed),
        );
        let (request, mut owner) =
            RequestBuilder::build(&session, CallKind::Request, request, inputs, room, deadline)
                .await?;
        let pending = PendingRequest::new(
            &session,
            CallKind::Request,
            request,
            owner.as_mut(),
            deadline,
        );
        let response = pending.await?.infer().await?;
        // It shrinks slowly, so that one small reply does not send the next large one inline.
        let room = response.output_room_wanted.max(room / 2);
        self.output_room.store(room, Ordering::Relaxed);
        let Some(owner) = &mut owner else {
            return Ok(Outputs::new(response, |_| Data::NONE));
        };
        let mut region = owner.take().await.map_err(Error::after_running)?;
        region.claim = None; // The caller may keep the outputs.
        Ok(Outputs::in_region(response, region, &self.client.permits))
    }

    /// Runs a decoupled model, and returns the stream of its responses.
    ///
    /// It waits for the first response, so a request that is refused fails here.
    pub async fn stream(&self, inputs: &Inputs<'_>) -> Result<Stream> {
        self.stream_with(inputs, &Options::new()).await
    }

    /// As [`stream`](Self::stream), with options. A timeout is for the whole stream.
    pub async fn stream_with(&self, inputs: &Inputs<'_>, options: &Options) -> Result<Stream> {
        let deadline = options.deadline();
        self.with_session(|session| self.stream_in(session, inputs, options, deadline))
            .await
    }

    pub(crate) async fn stream_in(
        &self,
        session: Arc<Session>,
        inputs: &Inputs<'_>,
        options: &Options,
        deadline: Deadline,
    ) -> Result<Stream> {
        let request = self.request(options);
        let (request, mut owner) =
            RequestBuilder::build(&session, CallKind::Stream, request, inputs, 0, deadline).await?;
        let pending = PendingRequest::new(
            &session,
            CallKind::Stream,
            request,
            owner.as_mut(),
            deadline,
        );
        Stream::open(self.client.clone(), pending.await?).await
    }

    /// Leases memory for the largest request that will be made, to fill and run in place.
    pub async fn lease(&self, layout: &Layout) -> Result<Lease> {
        self.client.reach().await?;
        let plan = &self.plans.get(self, layout).await?;
        self.with_session(|session| async move {
            let part = &plan.layout.parts[0];
            let region = Region::obtain(&session, part, layout.wait_us, Deadline::NEVER).await?;
            let mut lease = Lease::new(self.clone(), Arc::clone(plan), region);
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

    /// Opens a sequence that belongs to the user, so that the user's processes can take turns.
    ///
    /// With `start`, the first step starts or restarts it, and otherwise continues it. Dropping it
    /// leaves it open: only a last step or [`Sequence::end`] ends it.
    pub fn shared_sequence(&self, id: impl Into<SequenceId>, start: bool) -> Sequence {
        Sequence::shared(self.clone(), id.into(), start)
    }

    /// Whether a reload has outdated a lease. If that cannot be found out, its request will tell.
    pub(crate) async fn has_outgrown(&self, lease: &Lease, layout: &Layout) -> bool {
        match self.plans.get(self, layout).await {
            Ok(latest) => latest.layout.model_revision != lease.tensors.plan.layout.model_revision,
            Err(error) => matches!(
                error.reason(),
                Reason::TensorMismatch | Reason::TensorUnknown
            ),
        }
    }

    /// A request to this model that has yet to get its tensors.
    pub(crate) fn request(&self, options: &Options) -> v1::InferRequest {
        v1::InferRequest {
            model: self.name().to_owned(),
            version: self.version().to_owned(),
            ..options.request.clone()
        }
    }

    /// Makes an attempt in the current session, and a second if the first did not run because that
    /// session, or a cached lease, turned out to be gone.
    pub(crate) async fn with_session<T, F>(&self, attempt: impl Fn(Arc<Session>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let is_gone =
            |error: &Error| matches!(error.reason(), Reason::LeaseLost | Reason::LeaseUnknown);
        match attempt(self.client.session()).await {
            Err(error) if error.outcome() == Outcome::NotRun && is_gone(&error) => {}
            outcome => return outcome,
        }
        attempt(self.client.session()).await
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
