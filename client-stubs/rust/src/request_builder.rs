//! The request of a plain inference. Its inputs lie first in one lease, and the outputs' room follows.

use std::sync::Arc;

use bytes::Bytes;

use crate::call_limit::CallKind;
use crate::deadline::Deadline;
use crate::region::{Region, range_of};
use crate::region_owner::RegionOwner;
use crate::scratch_leases::{take_if_free, take_in_turn};
use crate::session::Session;
use crate::tensor::shape_to_wire;
use crate::v1::tensor::Content;
use crate::{Inputs, Result, Tensor, v1};

/// The total size up to which a request's inputs, or its outputs, are sent inline.
const INLINE_BYTES: u64 = 4096;
/// Inputs of up to this go inline if they get no lease. The daemon takes requests of 64 MiB.
const MOST_INLINE_BYTES: u64 = 63 << 20;
const ALIGNMENT: u64 = 64;

pub(crate) struct RequestBuilder {
    request: v1::InferRequest,
    /// None if everything travels inline.
    region: Option<Region>,
    /// Of what has been placed in the region.
    end: u64,
}

impl RequestBuilder {
    /// Adds the inputs to a request, and `output_room` bytes if that is worth it and there is room.
    pub async fn build(
        session: &Arc<Session>,
        kind: CallKind,
        request: v1::InferRequest,
        inputs: &Inputs<'_>,
        output_room: u64,
        deadline: Deadline,
    ) -> Result<(v1::InferRequest, Option<RegionOwner>)> {
        let (mut total, mut packed) = (0, 0);
        for (name, tensor) in inputs {
            tensor.check_size(name)?;
            let size = tensor.bytes().len() as u64;
            total += size;
            packed += size.next_multiple_of(ALIGNMENT);
        }
        let input_room = if total > INLINE_BYTES { packed } else { 0 };
        let mut region = None;
        if output_room > INLINE_BYTES {
            region = take_if_free(session, input_room + output_room, deadline).await?;
        }
        let output_room = region.is_some().then_some(output_room);
        if region.is_none() && total > MOST_INLINE_BYTES {
            region = Some(Box::pin(take_in_turn(session, input_room, deadline)).await?);
        } else if region.is_none() && input_room > 0 {
            region = take_if_free(session, input_room, deadline).await?;
        }
        if let (CallKind::Stream, Some(region)) = (kind, &mut region) {
            region.claim = None; // Its reader may be the one who waits.
        }

        let mut builder = Self {
            request,
            region,
            end: 0,
        };
        for (name, tensor) in inputs {
            builder.add_input(name, tensor, input_room > 0);
        }
        builder.request.output_room = output_room.and_then(|size| builder.place(size));
        Ok((builder.request, builder.region.map(RegionOwner::new)))
    }

    fn add_input(&mut self, name: &str, tensor: &Tensor<'_>, in_region: bool) {
        let bytes = tensor.bytes();
        let content = if in_region
            && !bytes.is_empty()
            && let Some(slice) = self.place(bytes.len() as u64)
            && let Some(Region { map: Some(map), .. }) = &mut self.region
        {
            map[range_of(&slice)].copy_from_slice(bytes);
            Content::Slice(slice)
        } else {
            Content::Data(Bytes::copy_from_slice(bytes))
        };
        self.request.inputs.push(v1::Tensor {
            name: name.to_owned(),
            datatype: tensor.datatype().into(),
            shape: shape_to_wire(tensor.shape()),
            content: Some(content),
        });
    }

    /// The next bytes of the region.
    fn place(&mut self, byte_size: u64) -> Option<v1::Slice> {
        let region = self.region.as_mut()?;
        let slice = v1::Slice {
            lease_id: region.info.id,
            offset: self.end,
            byte_size,
        };
        region.mark_used(self.end + byte_size);
        self.end += byte_size.next_multiple_of(ALIGNMENT);
        Some(slice)
    }
}
