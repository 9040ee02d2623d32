//! What a request or a lease may ask for besides its tensors.

use std::time::Duration;

use crate::deadline::{Deadline, micros};
use crate::tensor::shape_to_wire;
use crate::{MemoryKind, Parameter, v1};

/// The options of one request. By default there is no timeout, and all outputs come back.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) request: v1::InferRequest,
    pub(crate) leaves_on_gpu: bool,
    timeout: Option<Duration>,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fails with [`Timeout`](crate::Reason::Timeout) after this long. The daemon drops a request
    /// that expires in its queue, but one that has reached Triton keeps running.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The longest wait in the daemon's queue, and in Triton's if the model allows.
    pub fn queue_timeout(mut self, timeout: Duration) -> Self {
        self.request.queue_timeout_us = micros(timeout);
        self
    }

    /// Triton's request id, for its logs and traces.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.request.id = id.into();
        self
    }

    /// Triton's priority level; 1 is the highest.
    pub fn priority(mut self, level: u64) -> Self {
        self.request.priority = level;
        self
    }

    /// A `bool`, `i64`, `f64` or string for the model.
    pub fn parameter(mut self, name: impl Into<String>, value: impl Into<Parameter>) -> Self {
        let value = Some(value.into());
        (self.request.parameters).insert(name.into(), v1::Parameter { value });
        self
    }

    /// An HTTP or gRPC header for Triton. The daemon refuses a name that it or the protocols use
    /// themselves, and a value that is not printable ASCII.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.headers.insert(name.into(), value.into());
        self
    }

    /// Allows any number of rows, which must be independent of each other. The daemon sends them as
    /// concurrent batches of the model's `max_batch_size`, and joins the outputs in order. No rows
    /// give empty outputs. Stateful and decoupled models refuse it.
    pub fn split(mut self) -> Self {
        self.request.split = true;
        self
    }

    /// W3C trace context.
    pub fn trace(mut self, traceparent: impl Into<String>, tracestate: impl Into<String>) -> Self {
        self.request.traceparent = traceparent.into();
        self.request.tracestate = tracestate.into();
        self
    }

    /// Asks for this output. Once any is named, only those come back.
    pub fn output(self, name: impl Into<String>) -> Self {
        self.classes(name, 0)
    }

    /// As [`output`](Self::output), but asks for its top classes, as strings `score:index:label`.
    pub fn classes(mut self, name: impl Into<String>, count: u32) -> Self {
        self.request.outputs.push(v1::RequestedOutput {
            name: name.into(),
            classification: count,
            slice: None,
        });
        self
    }

    /// Makes this step the last of its [`Sequence`](crate::Sequence).
    pub fn last_step(mut self) -> Self {
        self.request.sequence_end = true;
        self
    }

    /// Does not copy a GPU lease's outputs to the host: they come with a shape and no bytes. Find
    /// them with [`Lease::gpu_output`](crate::Lease::gpu_output).
    pub fn leave_on_gpu(mut self) -> Self {
        self.leaves_on_gpu = true;
        self
    }

    pub(crate) fn deadline(&self) -> Deadline {
        self.timeout.map_or(Deadline::NEVER, Deadline::after)
    }
}

macro_rules! parameters {
    ($($source:ty => $variant:ident),*) => {
        $(impl From<$source> for Parameter {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        })*
    };
}

parameters! {
    bool => BoolValue, i32 => IntValue, i64 => IntValue, f64 => DoubleValue,
    &str => StringValue, String => StringValue
}

/// The largest request that a lease must hold. A model with fixed shapes needs only the default.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Layout {
    pub(crate) spec: v1::LayoutSpec,
    pub(crate) wait_us: u64,
}

impl Layout {
    /// The model's own shapes and all its outputs, in host memory.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the largest shape of a tensor that has variable dimensions. Naming an optional input
    /// includes it. An output of variable size is copied unless it has such a bound.
    pub fn shape(mut self, name: &str, shape: &[usize]) -> Self {
        self.bound(name).shape = shape_to_wire(shape);
        self
    }

    /// Sets the room in bytes for an output, or for strings. Each string takes its length plus 4.
    pub fn byte_size(mut self, name: &str, byte_size: usize) -> Self {
        self.bound(name).byte_size = byte_size as u64;
        self
    }

    /// Includes this output. If any outputs are named, the others are left out.
    pub fn output(mut self, name: impl Into<String>) -> Self {
        self.spec.outputs.push(name.into());
        self
    }

    /// Allows more rows than the model's `max_batch_size`, and makes each request of the lease with
    /// [`Options::split`].
    pub fn split(mut self) -> Self {
        self.spec.split = true;
        self
    }

    /// Host memory, GPU memory, or `Auto`: GPU memory if it can be shared.
    pub fn memory(mut self, memory: MemoryKind) -> Self {
        (self.spec.placement.get_or_insert_default()).set_memory(memory);
        self
    }

    /// The GPU's UUID, as nvidia-smi prints it. By default it is the daemon's first.
    pub fn device(mut self, uuid: impl Into<String>) -> Self {
        self.spec.placement.get_or_insert_default().device = uuid.into();
        self
    }

    /// If memory is short, waits this long for some to be freed.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.wait_us = micros(wait);
        self
    }

    fn bound(&mut self, name: &str) -> &mut v1::TensorBound {
        let bounds = &mut self.spec.tensors;
        let known = bounds.iter().position(|bound| bound.name == name);
        let index = known.unwrap_or_else(|| {
            bounds.push(v1::TensorBound {
                name: name.to_owned(),
                ..Default::default()
            });
            bounds.len() - 1
        });
        &mut bounds[index]
    }
}
