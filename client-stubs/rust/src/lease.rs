//! One request's memory, to fill and run in place.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::call_limit::CallKind;
use crate::deadline::Deadline;
use crate::lease_plan::LeasePlan;
use crate::lease_tensors::LeaseTensors;
use crate::pending_request::PendingRequest;
use crate::private_copy::{PrivateCopy, PrivateGpuCopy};
use crate::region::{Region, detached, range_of};
use crate::region_owner::RegionOwner;
use crate::tensor::{Data, check_type};
use crate::v1::tensor::Content;
use crate::{
    DataType, Element, Error, LeaseInfo, MemoryKind, Model, Options, Outputs, Reason, Result,
    Tensor, v1,
};

/// Shared memory that is laid out for a model, from [`Model::lease`]. Dropping it gives it back.
///
/// It starts as zeros.
///
/// You cannot touch a slice while its request is in flight. While the future exists, the compiler
/// enforces that:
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
/// Nor can a tensor be written while it is a source:
///
/// ```compile_fail,E0499
/// # async fn frame(mut lease: tensorlease::Lease) -> tensorlease::Result<()> {
/// let outputs = lease.infer().await?; // Add `.into_owned()` to feed them back.
/// lease.write("state", &outputs["state"]).await?;
/// # Ok(()) }
/// ```
///
/// If the future times out, or is dropped or forgotten, Triton may still be at work. So the request
/// owns the memory until it has settled. Meanwhile inputs are written to a private copy. The next
/// request waits for the abandoned one within its own timeout, and then copies them in:
///
/// ```no_run
/// # use std::time::Duration;
/// # async fn frame(mut lease: tensorlease::Lease) -> tensorlease::Result<()> {
/// let _ = tokio::time::timeout(Duration::from_millis(5), lease.infer()).await;
/// lease.input::<f32>("image").await?.fill(0.0); // Does not wait for Triton.
/// # Ok(()) }
/// ```
pub struct Lease {
    pub(crate) model: Model,
    pub(crate) tensors: LeaseTensors,
    pub(crate) owner: RegionOwner,
    /// Whether the model was reloaded with other tensors.
    pub(crate) is_outdated: bool,
    info: LeaseInfo,
    /// None for GPU memory.
    private_copy: Option<PrivateCopy>,
    private_gpu_copy: PrivateGpuCopy,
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
    pub(crate) fn new(model: Model, plan: Arc<LeasePlan>, region: Region) -> Self {
        Self {
            model,
            tensors: LeaseTensors::new(plan, region.info.id),
            info: region.info.clone(),
            private_copy: region.map.as_ref().map(PrivateCopy::new),
            private_gpu_copy: PrivateGpuCopy::new(),
            owner: RegionOwner::new(region),
            is_outdated: false,
        }
    }

    /// Wipes what earlier users left, before the lease is handed to the next.
    pub(crate) async fn zero(&mut self) -> Result<()> {
        self.private_gpu_copy.clear();
        let region = self.owner.region().await?;
        self.private_copy = region.map.as_ref().map(PrivateCopy::new);
        let used = std::mem::take(&mut region.used);
        region.mark_used(self.tensors.plan.layout.parts[0].byte_size);
        match &mut region.map {
            Some(map) => map[..used].fill(0),
            None if used > 0 => self.upload(0, vec![0; used].into()).await?,
            None => {}
        }
        Ok(())
    }

    /// What was granted: its id, size and kind of memory, and a GPU lease's handle.
    pub fn info(&self) -> &LeaseInfo {
        &self.info
    }

    /// An input's elements in host memory, where Triton reads them.
    pub async fn input<T: Element>(&mut self, name: &str) -> Result<&mut [T]> {
        check_type(self.tensors.room(name)?, T::DATATYPE)?;
        let range = self.tensors.range(name)?;
        let Some(room) = self.host_room(name).await? else {
            let fault = "is on a GPU: use `write`, or the handle from `gpu_input`";
            return Err(Error::of_tensor(Reason::InvalidRequest, name, fault));
        };
        let bytes = &mut room[..range.len()];
        if T::DATATYPE == DataType::Bool {
            // `write` may have left bytes that are no `bool`.
            for byte in bytes.iter_mut() {
                *byte = u8::from(*byte != 0);
            }
        }
        bytemuck::checked::try_cast_slice_mut(bytes).map_err(|why| Error::mismatch(name, why))
    }

    /// Gives an input any shape that fits its room. This costs no call.
    pub fn reshape(&mut self, name: &str, shape: &[usize]) -> Result<()> {
        self.tensors.reshape(name, shape)
    }

    /// Copies a tensor in, with its shape. This is how strings and GPU memory are filled.
    pub async fn write(&mut self, name: &str, tensor: &Tensor<'_>) -> Result<()> {
        if !self.owner.is_away() {
            self.owner.region().await?;
        }
        let Some(range) = self
            .tensors
            .put(name, tensor)?
            .filter(|range| !range.is_empty())
        else {
            return Ok(());
        };
        if let Some(room) = self.host_room(name).await? {
            room[..range.len()].copy_from_slice(tensor.bytes());
            return Ok(());
        }
        let data = Bytes::copy_from_slice(tensor.bytes());
        self.private_gpu_copy.insert(range.start, data);
        if self.owner.is_away() {
            return Ok(());
        }
        self.settle().await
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
        let response = self.send(options, deadline).await;
        let response = response.inspect_err(|error| {
            if error.reason() == Reason::ModelChanged {
                self.is_outdated = true;
                self.model.plans.forget();
            }
        })?;

        let mut copies = HashMap::new();
        if self.info.memory() == MemoryKind::Cuda && !options.leaves_on_gpu {
            let copying = Box::pin(deadline.back_up(self.download(&response)));
            copies = copying.await.map_err(Error::after_running)?;
        }
        let region = &*self.owner.region().await.map_err(Error::after_running)?;
        let find = |slice: &v1::Slice| match &region.map {
            Some(map) => Data::Borrowed(&map[range_of(slice)]),
            None => copies.remove(&range_of(slice)).unwrap_or(Data::NONE),
        };
        Ok(Outputs::new(response, find))
    }

    /// Waits until no request can touch the memory, and all writes have been copied in.
    pub async fn settle(&mut self) -> Result<()> {
        let region = self.owner.region().await?;
        if let (Some(private), Some(map)) = (&mut self.private_copy, &mut region.map) {
            private.copy_into(map);
        }
        while let Some((&start, data)) = self.private_gpu_copy.iter().next() {
            Box::pin(self.upload(start, data.clone())).await?;
            self.private_gpu_copy.remove(&start);
        }
        Ok(())
    }

    /// Where an input lies, if that is on a GPU.
    pub fn gpu_input(&self, name: &str) -> Option<GpuSlice<'_>> {
        self.gpu_slice(self.tensors.room(name).ok()?)
    }

    /// Where an output lies, if that is on a GPU.
    pub fn gpu_output(&self, name: &str) -> Option<GpuSlice<'_>> {
        self.gpu_slice(self.tensors.output(name)?)
    }

    /// An input's room, or a copy of it while a request has the memory. None for GPU memory.
    async fn host_room(&mut self, name: &str) -> Result<Option<&mut [u8]>> {
        let room = self.tensors.whole_range(name)?;
        let Some(private) = &mut self.private_copy else {
            return Ok(None);
        };
        if self.owner.is_away() {
            self.owner.session.check()?;
            return Ok(Some(private.room(room)));
        }
        Ok(self.owner.region().await?.map.as_mut().map(|map| {
            private.copy_into(map);
            &mut map[room]
        }))
    }

    async fn send(&mut self, options: &Options, deadline: Deadline) -> Result<v1::InferResponse> {
        let what = "an earlier request to finish with the lease";
        deadline.limit(what, self.settle()).await?;
        let request = self.tensors.complete(self.model.request(options));
        let session = Arc::clone(&self.owner.session);
        let owner = Some(&mut self.owner);
        let pending =
            PendingRequest::new(&session, CallKind::Request, request, owner, deadline).await?;
        pending.infer().await
    }

    /// The daemon writes it, so an abandoned copy must end before the next use begins.
    async fn upload(&mut self, start: usize, data: Bytes) -> Result<()> {
        let pinned = self.owner.pin().await?;
        detached(async move {
            let outcome = pinned.region.upload(start, data).await;
            pinned.unpin();
            outcome
        })
        .await
    }

    /// The daemon reads the outputs, so an abandoned copy must end before the next use begins.
    async fn download(
        &mut self,
        response: &v1::InferResponse,
    ) -> Result<HashMap<Range<usize>, Data<'static>>> {
        let range = |output: &v1::Tensor| match &output.content {
            Some(Content::Slice(slice)) => Some(range_of(slice)),
            _ => None,
        };
        let ranges: Vec<_> = response.outputs.iter().filter_map(range).collect();
        let pinned = self.owner.pin().await?;
        detached(async move {
            let copying = async {
                let mut copies = HashMap::new();
                for range in ranges {
                    let chunks = pinned.region.download(range.clone()).await?;
                    copies.insert(range, Data::copy_of(&chunks));
                }
                Ok(copies)
            };
            let outcome = copying.await;
            pinned.unpin();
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
