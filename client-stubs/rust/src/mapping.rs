//! A lease's file, mapped. This is the crate's only unsafe code.
//!
//! The file must not change or shrink under a reference into it. The daemon grants it to this
//! session alone, never shrinks it, and lets Triton touch it only between a request and its
//! settling. For all that time the [`Mapping`] is owned by the request's task (see `RegionOwner`),
//! which makes no reference into it.
#![expect(unsafe_code)]

use std::fs::File;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::{io, slice};

use memmap2::MmapRaw;

use crate::v1;

pub(crate) struct Mapping(Arc<MmapRaw>);

/// Reads a lease's inputs while a request has its mapping. Triton does not write those.
pub(crate) struct InputReader(Arc<MmapRaw>);

impl Mapping {
    pub fn open(info: &v1::LeaseInfo) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(&info.path)?;
        if file.metadata()?.len() < info.byte_size {
            return Err(io::Error::other("the file was truncated"));
        }
        Ok(Self(Arc::new(MmapRaw::map_raw(&file)?)))
    }

    /// Only the lease that owns this mapping may keep the reader.
    pub fn input_reader(&self) -> InputReader {
        InputReader(Arc::clone(&self.0))
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: no request is using the memory, as the top of this file explains.
        unsafe { slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}

impl DerefMut for Mapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. The reader is not in use, since that borrows the same lease.
        unsafe { slice::from_raw_parts_mut(self.0.as_mut_ptr(), self.0.len()) }
    }
}

impl InputReader {
    /// The room of one input.
    pub fn bytes(&self, room: Range<usize>) -> &[u8] {
        assert!(room.start <= room.end && room.end <= self.0.len());
        // SAFETY: the range is within the map. Only the lease writes its inputs, and it is borrowed.
        unsafe { slice::from_raw_parts(self.0.as_ptr().add(room.start), room.len()) }
    }
}
