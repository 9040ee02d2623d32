//! Zero-copy inference on NVIDIA Triton, through the tensorlease daemon.
//!
//! ```no_run
#![doc = include_str!("../examples/basic.rs")]
//! ```
//!
//! | To | Use |
//! |---|---|
//! | run a model on ordinary slices | [`Model::infer`] |
//! | write straight into the memory that Triton reads | [`Model::lease`] |
//! | share a few leases among many tasks | [`Model::pool`] |
//! | run a stateful or a decoupled model | [`Model::sequence`], [`Model::stream`] |
//! | set a timeout, a priority, parameters or headers | [`Options`] |
//! | send more rows than the model's `max_batch_size`, or none | [`Options::split`], [`Layout::split`] |
//! | use GPU memory | [`Layout::memory`], [`Lease::write`], [`GpuSlice`] |
//!
//! # Memory
//!
//! Dropping a lease releases it. The client caches up to 512 MiB of host leases for 10 seconds, so
//! that the next lease of a similar size needs no call. The cache is emptied when the daemon runs
//! short of memory.
//!
//! [`Model::infer`] copies inputs of more than 4 KiB into a lease. Large outputs use it too, once a
//! response has shown their size. Outputs of 1 MiB or more stay in the lease. Once results hold
//! four leases, further outputs are copies, so that a list of results cannot fill /dev/shm.
//!
//! # Timeouts
//!
//! Set a request's timeout in its [`Options`]. If the daemon is frozen, the request fails 50 ms
//! late. Limit other calls with [`tokio::time::timeout`]. A client keeps at most a few thousand
//! requests open for each model, and queues the rest.
//!
//! # When the daemon restarts
//!
//! The client reconnects by itself, also while the program is idle.
//!
//! | The daemon was | Then |
//! |---|---|
//! | handed over, or killed | The session is resumed, with its host leases and sequences. GPU leases fail with [`Reason::LeaseLost`] |
//! | stopped and started | There is a new session. Clients, models and pools work on. Older leases fail with [`Reason::LeaseLost`], and sequences with [`Reason::SequenceLost`] |
//!
//! A request that the daemon may have had fails with [`Reason::DaemonUnavailable`] and
//! [`Outcome::Unknown`], and is never sent again. Any other call
//! [waits](ClientBuilder::reconnect_wait) for the next daemon. After an administrator has revoked
//! the session, every call fails with [`Reason::Revoked`].

mod call_limit;
mod client;
mod connection;
mod deadline;
mod default_socket;
mod error;
mod lease;
mod lease_cache;
mod lease_plan;
mod lease_tensors;
mod mapping;
mod model;
mod options;
mod outputs;
mod pending_request;
mod pool;
mod private_copy;
mod region;
mod region_owner;
mod request_builder;
mod scratch_leases;
mod sequence;
mod session;
mod session_keeper;
mod stream;
mod tensor;

/// The messages and the gRPC client that are generated from `tensorlease.proto`.
#[allow(missing_docs, clippy::all, clippy::pedantic, rustdoc::all)]
pub mod v1 {
    tonic::include_proto!("tensorlease.v1");
}

pub use half::{bf16, f16};

pub use client::{Client, ClientBuilder};
pub use connection::Stub;
pub use error::{Error, Result};
pub use lease::{GpuSlice, Lease};
pub use model::{Inputs, Model};
pub use options::{Layout, Options};
pub use outputs::Outputs;
pub use pool::{Pool, PooledLease};
pub use sequence::{Sequence, SequenceId};
pub use stream::Stream;
pub use tensor::{Element, Tensor};
pub use v1::parameter::Value as Parameter;
pub use v1::{DataType, LeaseInfo, MemoryKind, ModelInfo, Outcome, Reason, TensorSpec};
