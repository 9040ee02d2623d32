//! Inputs that were written while an abandoned request had the lease's memory.

use std::collections::HashMap;
use std::ops::Range;

use bytes::Bytes;

use crate::mapping::{InputReader, Mapping};

/// Inputs in host memory: a private copy of each one's room.
pub(crate) struct PrivateCopy {
    reader: InputReader,
    /// Words, so that they are aligned for every element.
    copies: HashMap<Range<usize>, Vec<u64>>,
}

impl PrivateCopy {
    pub fn new(map: &Mapping) -> Self {
        Self {
            reader: map.input_reader(),
            copies: HashMap::new(),
        }
    }

    /// The copy of an input's room, which starts with what the lease holds there.
    pub fn room(&mut self, room: Range<usize>) -> &mut [u8] {
        let size = room.len();
        let words = self.copies.entry(room).or_insert_with_key(|room| {
            let mut words = vec![0; size.div_ceil(size_of::<u64>())];
            bytemuck::cast_slice_mut(&mut words)[..size]
                .copy_from_slice(self.reader.bytes(room.clone()));
            words
        });
        &mut bytemuck::cast_slice_mut(words)[..size]
    }

    pub fn copy_into(&mut self, map: &mut Mapping) {
        for (room, words) in self.copies.drain() {
            let size = room.len();
            map[room].copy_from_slice(&bytemuck::cast_slice(&words)[..size]);
        }
    }
}

/// Inputs in GPU memory: the bytes last written to each, by where they go.
pub(crate) type PrivateGpuCopy = HashMap<usize, Bytes>;
