//! One request's memory, to fill and run in place.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::custody::Custody;
use crate::draft::Draft;
use crate::flight::Flight;
use crate::region::{Region, detached, range_of};
use crate::sequence::counted;
use crate::tensor::{Data, check_type};
use crate::v1::tensor::Content;
use crate::{
    DataType, Element, Error, LeaseInfo, MemoryKind, Model, Options, Outputs, Reason, Result,
    Tensor, v1,
};

/// Shared memory that is laid out for a model, from [`Model::lease`]. Dropping it gives it back.
///
/// It is not zeroed: it may hold this client's earlier data.
///
/// No slice can be touched while its request is in flight. While the future lives, the compiler
/// sees to that:
///
/// ```compile_fail,E0499
/// # async fn frame(mut lease: tensorlease::Lease) -> tensorlease::Result<()> {
/// let image = lease.input::<f32>("image").await?;
/// let answer = lease.infer();
/// image.fill(0.0); // Triton may be reading it.
/// answer.await?;
/// # Ok(()) }
/// ```
///
/// Nor does an output outlive the next request:
///
/// ```compile_fail,E0499
/// # async fn frames(mut lease: tensorlease::Lease) -> tensorlease::Result<()> {
/// let first = lease.infer().await?;
/// lease.infer().await?;
/// first["scores"].values::<f32>()?; // It has been overwritten.
/// # Ok(()) }
/// ```
///
/// If the future times out, or is dropped or forgotten, Triton may still be at work. So the request
/// owns the memory until it has settled, and whatever gives access to it waits for that:
///
/// ```no_run
/// # use std::time::Duration;
/// # async fn frame(mut lease: tensorlease::Lease) -> tensorlease::Result<()> {
/// let _ = tokio::time::timeout(Duration::from_millis(5), lease.infer()).await;
/// lease.input::<f32>("image").await?.fill(0.0); // Waits until Triton has finished.
/// # Ok(()) }
/// ```
pub struct Lease {
    pub(crate) model: Model,
    pub(crate) draft: Draft,
    pub(crate) custody: Custody,
    /// Whether the model was reloaded with other tensors.
    pub(crate) is_outdated: bool,
    info: LeaseInfo,
}

/// Where a tensor lies on a GPU, for code that uses CUDA itself.
///
/// Open the handle once, and close it before the lease is dropped. Finish your own work on the
/// memory before a request, and after an abandoned one call [`Lease::settle`] before doing more.
#[derive(Clone, Copy, Debug)]
pub struct GpuSlice<'a> {
    /// The 64 bytes of the whole lease's `CUipcMemHandle`.
    pub ipc_handle: &'a [u8],
    /// The GPU's UUID.
    pub device: &'a str,
    /// Where the tensor starts in the lease.
    pub offset: u64,
    /// The room that it has.
    pub byte_size: u64,
}

impl Lease {
    pub(crate) fn new(model: Model, layout: Arc<v1::Layout>, region: Region) -> Self {
        Self {
            model,
            draft: Draft::new(layout, Some(region.info.id)),
            info: region.info.clone(),
            custody: Custody::new(region),
            is_outdated: false,
        }
    }

    /// What was granted: its id, size and kind of memory, and a GPU lease's handle.
    pub fn info(&self) -> &LeaseInfo {
        &self.info
    }

    /// An input's elements in host memory, where Triton reads them.
    pub async fn input<T: Element>(&mut self, name: &str) -> Result<&mut [T]> {
        check_type(self.draft.room(name)?, T::DATATYPE)?;
        let range = self.draft.range(name)?;
        let Some(map) = &mut self.custody.region().await?.map else {
            let fault = "is on a GPU: use `write`, or the handle from `gpu_input`";
            return Err(Error::of_tensor(Reason::InvalidRequest, name, fault));
        };
        let bytes = &mut map[range];
        if T::DATATYPE == DataType::Bool {
            // Earlier data may hold bytes that are no `bool`.
            for byte in bytes.iter_mut() {
                *byte = u8::from(*byte != 0);
            }
        }
        bytemuck::checked::try_cast_slice_mut(bytes).map_err(|why| Error::mismatch(name, why))
    }

    /// Gives an input any shape that fits its room. This costs no call.
    pub fn reshape(&mut self, name: &str, shape: &[usize]) -> Result<()> {
        self.draft.reshape(name, shape)
    }

    /// Copies a tensor in, with its shape. This is how strings and GPU memory are filled.
    pub async fn write(&mut self, name: &str, tensor: &Tensor<'_>) -> Result<()> {
        let region = self.custody.region().await?;
        let Some(range) = self.draft.put(name, tensor)? else {
            return Ok(());
        };
        if let Some(map) = &mut region.map {
            map[range].copy_from_slice(tensor.bytes());
            return Ok(());
        }
        // The daemon writes it, so an abandoned copy must end before the next use begins.
        let data = Bytes::copy_from_slice(tensor.bytes());
        let loan = self.custody.lend().await?;
        detached(async move {
            let outcome = loan.region.upload(range.start, data).await;
            loan.repay();
            outcome
        })
        .await
    }

    /// Runs the model in place. The outputs of a GPU lease are copied to the host.
    ///
    /// Dropping the future cancels the request.
    pub async fn infer(&mut self) -> Result<Outputs<'_>> {
        self.infer_with(&Options::new()).await
    }

    /// As [`infer`](Self::infer), with options.
    pub async fn infer_with(&mut self, options: &Options) -> Result<Outputs<'_>> {
        let deadline = options.deadline();
        let request = (self.draft).request(self.model.name(), self.model.version(), options);
        let session = Arc::clone(&self.custody.session);
        let flight = Flight::new(&session, request, Some(&mut self.custody), deadline).await?;
        let answer = counted(options, &session, flight.infer()).await;
        let answer = answer.inspect_err(|error| {
            if error.reason() == Reason::ModelChanged {
                self.is_outdated = true;
                self.model.forget_plans();
            }
        })?;

        let mut copies = HashMap::new();
        if self.info.memory() == MemoryKind::Cuda && !options.leaves_on_gpu {
            let copying = Box::pin(deadline.back_up(self.download(&answer.response)));
            copies = copying.await.map_err(Error::after_sending)?;
        }
        let region = &*self.custody.region().await.map_err(Error::after_sending)?;
        let find = |slice: &v1::Slice| match &region.map {
            Some(map) => Data::Borrowed(&map[range_of(slice)]),
            None => copies.remove(&range_of(slice)).unwrap_or(Data::NONE),
        };
        Ok(Outputs::new(answer, &self.model.client.permits, find))
    }

    /// Waits until no request can touch the memory.
    pub async fn settle(&mut self) -> Result<()> {
        self.custody.region().await.map(drop)
    }

    /// Where an input lies, if that is on a GPU.
    pub fn gpu_input(&self, name: &str) -> Option<GpuSlice<'_>> {
        self.gpu_slice(self.draft.room(name).ok()?)
    }

    /// Where an output lies, if that is on a GPU.
    pub fn gpu_output(&self, name: &str) -> Option<GpuSlice<'_>> {
        self.gpu_slice(self.draft.output(name)?)
    }

    /// The daemon reads the outputs, so an abandoned copy must end before the next use begins.
    async fn download(
        &mut self,
        response: &v1::InferResponse,
    ) -> Result<HashMap<Range<usize>, Data<'static>>> {
        let ours = |output: &v1::Tensor| match &output.content {
            Some(Content::Slice(slice)) if slice.lease_id == self.info.id => Some(range_of(slice)),
            _ => None,
        };
        let ranges: Vec<_> = response.outputs.iter().filter_map(ours).collect();
        let loan = self.custody.lend().await?;
        detached(async move {
            let copying = async {
                let mut copies = HashMap::new();
                for range in ranges {
                    let chunks = loan.region.download(range.clone()).await?;
                    copies.insert(range, Data::copy_of(&chunks));
                }
                Ok(copies)
            };
            let outcome = copying.await;
            loan.repay();
            outcome
        })
        .await
    }

    fn gpu_slice(&self, room: &v1::LayoutTensor) -> Option<GpuSlice<'_>> {
        let slice = (room.slice).filter(|_| self.info.memory() == MemoryKind::Cuda)?;
        Some(GpuSlice {
            ipc_handle: &self.info.cuda_ipc_handle,
            device: &self.info.device,
            offset: slice.offset,
            byte_size: slice.byte_size,
        })
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Lease"))
            .field("model", &self.model)
            .field("info", &self.info)
            .finish_non_exhaustive()
    }
}
