//! What a model answered.

use std::collections::HashMap;
use std::ops::Index;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::region::{Region, range_of};
use crate::tensor::{Data, shape_from_wire};
use crate::v1::tensor::Content;
use crate::{Parameter, Tensor, v1};

/// From this size on, an output stays in its lease in place of being copied.
const LEAST_LENT_BYTES: usize = 1 << 20;

/// A model's outputs by name: `outputs["scores"].values::<f32>()`.
///
/// The outputs of a [`Lease`](crate::Lease) borrow it. Other outputs are owned.
#[derive(Clone, Debug)]
pub struct Outputs<'a> {
    pub(crate) tensors: Vec<(String, Tensor<'a>)>,
    /// The version of the model that ran.
    pub version: String,
    /// The request's [id](crate::Options::id).
    pub id: String,
    /// The parameters that the model returned.
    pub parameters: HashMap<String, Parameter>,
}

impl<'a> Outputs<'a> {
    /// An output, unless the model left it out.
    pub fn get(&self, name: &str) -> Option<&Tensor<'a>> {
        let found = self.iter().find(|(each, _)| *each == name);
        found.map(|(_, tensor)| tensor)
    }

    /// The outputs with their names, in the order that they were asked for, or else the model's.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor<'a>)> {
        (self.tensors.iter()).map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Outputs that borrow nothing, by copying if need be.
    pub fn into_owned(self) -> Outputs<'static> {
        let own = |(name, tensor): (String, Tensor<'_>)| (name, tensor.into_owned());
        Outputs {
            tensors: self.tensors.into_iter().map(own).collect(),
            version: self.version,
            id: self.id,
            parameters: self.parameters,
        }
    }

    /// Reads a response. `find` gives the bytes of the outputs that lie in a lease.
    pub(crate) fn new(
        response: v1::InferResponse,
        mut find: impl FnMut(&v1::Slice) -> Data<'a>,
    ) -> Self {
        let tensors = response.outputs.into_iter().map(|output| {
            let data = match &output.content {
                None => Data::NONE,
                Some(Content::Data(bytes)) => Data::copy_of(&[bytes]),
                Some(Content::Slice(slice)) => find(slice),
            };
            let tensor = Tensor {
                datatype: output.datatype(),
                shape: shape_from_wire(&output.shape),
                data,
            };
            (output.name, tensor)
        });
        let parameters = response.parameters.into_iter();
        Self {
            tensors: tensors.collect(),
            version: response.version,
            id: response.id,
            parameters: parameters
                .filter_map(|(name, parameter)| Some((name, parameter.value?)))
                .collect(),
        }
    }
}

impl<'a> Index<&str> for Outputs<'a> {
    type Output = Tensor<'a>;

    /// Panics if there is no such output, as a map does.
    fn index(&self, name: &str) -> &Tensor<'a> {
        self.get(name).unwrap_or_else(|| {
            let names: Vec<_> = self.iter().map(|(name, _)| name).collect();
            panic!("there is no output {name:?}, only {names:?}")
        })
    }
}

impl Outputs<'static> {
    /// Reads a response whose slices lie in a region, which is given back with the last tensor in it.
    pub(crate) fn in_region(
        response: v1::InferResponse,
        region: Region,
        permits: &Arc<Semaphore>,
    ) -> Self {
        let permit = Arc::clone(permits).try_acquire_owned().ok();
        let may_be_kept = permit.is_some();
        let whole = Bytes::from_owner(KeptRegion {
            region,
            _permit: permit,
        });
        Self::new(response, |slice| {
            let bytes = whole.slice(range_of(slice));
            if may_be_kept && bytes.len() >= LEAST_LENT_BYTES {
                Data::Owned(bytes)
            } else {
                Data::copy_of(&[bytes])
            }
        })
    }
}

/// A region that tensors may keep only with a permit, so that many results do not fill /dev/shm.
struct KeptRegion {
    region: Region,
    _permit: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for KeptRegion {
    fn as_ref(&self) -> &[u8] {
        self.region.map.as_deref().unwrap_or_default()
    }
}
