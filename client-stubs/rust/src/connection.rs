//! The connection to whichever daemon is behind the socket.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::runtime::Handle;
use tonic::transport::{Channel, Endpoint};

use crate::call_limit::CallLimit;
use crate::v1::tensor_lease_service_client::TensorLeaseServiceClient;
use crate::{Error, Reason, Result};

/// The generated gRPC client.
pub type Stub = TensorLeaseServiceClient<Channel>;

/// The time between two tries to reach a daemon that is away.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub(crate) struct Connection {
    pub stub: Stub,
    pub calls: CallLimit,
    pub socket: String,
    pub reconnect_wait: Duration,
    /// For the work of destructors, which may run on any thread.
    pub runtime: Handle,
}

impl Connection {
    pub fn new(socket: String, reconnect_wait: Duration) -> Result<Self> {
        let endpoint = Endpoint::from_shared(format!("unix://{socket}"))
            .map_err(|error| Error::new(Reason::InvalidRequest, format!("{socket}: {error}")))?
            // Streams that no one reads must not use up the window of the whole connection.
            .initial_connection_window_size(i32::MAX.cast_unsigned());
        Ok(Self {
            // The outputs of a stream are inline, whatever their size.
            stub: Stub::new(endpoint.connect_lazy()).max_decoding_message_size(usize::MAX),
            calls: CallLimit::new(),
            socket,
            reconnect_wait,
            runtime: Handle::current(),
        })
    }

    pub fn explain(&self, status: &tonic::Status) -> Error {
        Error::from_status(status, &self.socket)
    }

    pub fn gone(&self) -> Error {
        let message = format!("the tensorlease daemon at {} went away", self.socket);
        Error::new(Reason::DaemonUnavailable, message)
    }
}

/// No code that holds one of this crate's locks leaves its data half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
