//! Where a lease's tensors lie, and the shapes that its inputs have now.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::lease_plan::LeasePlan;
use crate::region::range_of;
use crate::tensor::{byte_size, check_type, shape_from_wire, shape_to_wire};
use crate::v1::tensor::Content;
use crate::{Error, Reason, Result, Tensor, v1};

pub(crate) struct LeaseTensors {
    pub plan: Arc<LeasePlan>,
    lease_id: u64,
    /// In the layout's order.
    inputs: Vec<v1::Tensor>,
}

impl LeaseTensors {
    /// Every input has its largest shape.
    pub fn new(plan: Arc<LeasePlan>, lease_id: u64) -> Self {
        let input = |room: &v1::LayoutTensor| v1::Tensor {
            name: room.name.clone(),
            datatype: room.datatype,
            shape: room.shape.clone(),
            content: slice_in(lease_id, room).map(Content::Slice),
        };
        Self {
            inputs: plan.layout.inputs.iter().map(input).collect(),
            plan,
            lease_id,
        }
    }

    pub fn reset(&mut self) {
        *self = Self::new(Arc::clone(&self.plan), self.lease_id);
    }

    pub fn room(&self, name: &str) -> Result<&v1::LayoutTensor> {
        Ok(&self.plan.layout.inputs[self.index(name)?])
    }

    /// Where an input of numbers lies, at its present shape.
    pub fn range(&self, name: &str) -> Result<Range<usize>> {
        let input = &self.inputs[self.index(name)?];
        let shape = shape_from_wire(&input.shape);
        let size = byte_size(input.datatype(), &shape);
        let range = self.fit(name, &shape, size.unwrap_or_default())?;
        Ok(range.unwrap_or_default())
    }

    /// All the room that an input has in the lease.
    pub fn whole_range(&self, name: &str) -> Result<Range<usize>> {
        let slice = self.room(name)?.slice;
        Ok(slice.as_ref().map(range_of).unwrap_or_default())
    }

    pub fn reshape(&mut self, name: &str, shape: &[usize]) -> Result<()> {
        let index = self.index(name)?;
        let size = byte_size(self.inputs[index].datatype(), shape);
        self.fit(name, shape, size.unwrap_or_default())?;
        self.inputs[index].shape = shape_to_wire(shape);
        Ok(())
    }

    /// Takes a tensor's shape, and says where in the lease its bytes go, unless they go inline.
    pub fn put(&mut self, name: &str, tensor: &Tensor<'_>) -> Result<Option<Range<usize>>> {
        let index = self.index(name)?;
        check_type(&self.plan.layout.inputs[index], tensor.datatype())?;
        tensor.check_size(name)?;
        let range = self.fit(name, tensor.shape(), tensor.bytes().len())?;
        let input = &mut self.inputs[index];
        input.shape = shape_to_wire(tensor.shape());
        if range.is_none() {
            input.content = Some(Content::Data(Bytes::copy_from_slice(tensor.bytes())));
        }
        Ok(range)
    }

    pub fn output(&self, name: &str) -> Option<&v1::LayoutTensor> {
        self.plan
            .layout
            .outputs
            .iter()
            .find(|room| room.name == name)
    }

    /// Gives a request these tensors.
    pub fn complete(&self, mut request: v1::InferRequest) -> v1::InferRequest {
        if request.outputs.is_empty() {
            let ask = |room: &v1::LayoutTensor| v1::RequestedOutput {
                name: room.name.clone(),
                ..Default::default()
            };
            request.outputs = self.plan.layout.outputs.iter().map(ask).collect();
        }
        for output in &mut request.outputs {
            let room = self.output(&output.name);
            let room = room.filter(|_| output.classification == 0);
            output.slice = room.and_then(|room| slice_in(self.lease_id, room));
        }
        v1::InferRequest {
            split: request.split || self.plan.split,
            model_revision: self.plan.layout.model_revision,
            inputs: self.inputs.clone(),
            ..request
        }
    }

    fn index(&self, name: &str) -> Result<usize> {
        let names = || self.inputs.iter().map(|input| input.name.as_str());
        names().position(|each| each == name).ok_or_else(|| {
            let fault = format!("is not among the inputs {:?}", names().collect::<Vec<_>>());
            Error::of_tensor(Reason::TensorUnknown, name, fault)
        })
    }

    /// The start of an input's room, if it has any.
    fn fit(&self, name: &str, shape: &[usize], size: usize) -> Result<Option<Range<usize>>> {
        let Some(slice) = slice_in(self.lease_id, self.room(name)?) else {
            return Ok(None);
        };
        let room = range_of(&slice);
        if size <= room.len() {
            return Ok(Some(room.start..room.start + size));
        }
        let (room, advice) = (room.len(), self.plan.advice_for(shape));
        let fault = format!(
            "of shape {shape:?} needs {size} bytes, but the lease has {room} for it. {advice}"
        );
        Err(Error::mismatch(name, fault))
    }
}

fn slice_in(lease_id: u64, room: &v1::LayoutTensor) -> Option<v1::Slice> {
    Some(v1::Slice {
        lease_id,
        ..room.slice?
    })
}
