//! Tensors: a type, a shape, and bytes that are borrowed or owned.

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit};
use bytes::{BufMut, Bytes};
use half::{bf16, f16};

use crate::{DataType, Error, Reason, Result, v1};

/// A Rust type that is one of Triton's.
pub trait Element: NoUninit + CheckedBitPattern {
    /// Triton's name for it.
    const DATATYPE: DataType;
}

macro_rules! elements {
    ($($element:ty => $datatype:ident),* $(,)?) => {
        $(impl Element for $element {
            const DATATYPE: DataType = DataType::$datatype;
        })*

        /// The bytes of one element, unless they vary.
        fn width(datatype: DataType) -> Option<usize> {
            match datatype {
                $(DataType::$datatype => Some(size_of::<$element>()),)*
                DataType::Bytes | DataType::Unspecified => None,
            }
        }
    };
}

elements! {
    bool => Bool,
    u8 => Uint8, u16 => Uint16, u32 => Uint32, u64 => Uint64,
    i8 => Int8, i16 => Int16, i32 => Int32, i64 => Int64,
    f16 => Fp16, bf16 => Bf16, f32 => Fp32, f64 => Fp64,
}

/// An input or an output, row-major. Cloning it copies no elements.
///
/// ```
/// use tensorlease::Tensor;
///
/// let tensor = Tensor::new(&[2, 2], &[1.0_f32, 2.0, 3.0, 4.0]);
/// assert_eq!(tensor.values::<f32>()?[3], 4.0);
/// assert!(tensor.values::<i32>().is_err());
///
/// let words = Tensor::from_strings(&[2], ["to", "be"]);
/// assert_eq!(words.strings()?, [b"to", b"be"]);
/// # Ok::<(), tensorlease::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor<'a> {
    pub(crate) datatype: DataType,
    pub(crate) shape: Vec<usize>,
    pub(crate) data: Data<'a>,
}

#[derive(Clone)]
pub(crate) enum Data<'a> {
    Borrowed(&'a [u8]),
    Owned(Bytes),
}

impl<'a> Tensor<'a> {
    /// Borrows numbers. The shape includes the batch dimension, if the model batches.
    pub fn new<T: Element>(shape: &[usize], values: &'a [T]) -> Self {
        Self::from_bytes(T::DATATYPE, shape, bytemuck::cast_slice(values))
    }

    /// Borrows the little-endian bytes of a tensor of any type.
    pub fn from_bytes(datatype: DataType, shape: &[usize], bytes: &'a [u8]) -> Self {
        Self {
            datatype,
            shape: shape.to_vec(),
            data: Data::Borrowed(bytes),
        }
    }

    /// Makes a BYTES tensor of text or byte strings.
    pub fn from_strings(
        shape: &[usize],
        strings: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Self {
        let mut bytes = Vec::new();
        for string in strings {
            let string = string.as_ref();
            // The daemon refuses a string of 4 GiB, whose length then does not add up.
            bytes.put_u32_le(u32::try_from(string.len()).unwrap_or(u32::MAX));
            bytes.put_slice(string);
        }
        Self {
            datatype: DataType::Bytes,
            shape: shape.to_vec(),
            data: Data::Owned(bytes.into()),
        }
    }

    /// The type of its elements.
    pub fn datatype(&self) -> DataType {
        self.datatype
    }

    /// Its dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its bytes, as Triton has them.
    pub fn bytes(&self) -> &[u8] {
        match &self.data {
            Data::Borrowed(bytes) => bytes,
            Data::Owned(bytes) => bytes,
        }
    }

    /// Its elements, without a copy. It fails unless `T` is the tensor's type.
    pub fn values<T: Element>(&self) -> Result<&[T]> {
        self.require(T::DATATYPE)?;
        if self.bytes().is_empty() {
            return Ok(&[]);
        }
        bytemuck::checked::try_cast_slice(self.bytes())
            .map_err(|why| mismatch(format!("cannot be read as {}: {why}", name(T::DATATYPE))))
    }

    /// The elements of a BYTES tensor, without a copy.
    pub fn strings(&self) -> Result<Vec<&[u8]>> {
        self.require(DataType::Bytes)?;
        let mut strings = Vec::new();
        let mut rest = self.bytes();
        while !rest.is_empty() {
            let split = rest.split_first_chunk().and_then(|(length, after)| {
                after.split_at_checked(u32::from_le_bytes(*length) as usize)
            });
            let (string, after) = split.ok_or_else(|| mismatch("ends within a string"))?;
            strings.push(string);
            rest = after;
        }
        Ok(strings)
    }

    /// A tensor that borrows nothing, by copying if need be.
    pub fn into_owned(self) -> Tensor<'static> {
        let data = match self.data {
            Data::Borrowed(bytes) => Data::copy_of(&[bytes]),
            Data::Owned(bytes) => Data::Owned(bytes),
        };
        Tensor {
            datatype: self.datatype,
            shape: self.shape,
            data,
        }
    }

    /// Fails unless the bytes are as many as the shape needs.
    pub(crate) fn check_size(&self, name: &str) -> Result<()> {
        let given = self.bytes().len();
        match byte_size(self.datatype, &self.shape) {
            Some(needed) if needed != given => {
                let shape = &self.shape;
                let fault = format!("of shape {shape:?} needs {needed} bytes, but has {given}");
                Err(Error::mismatch(name, fault))
            }
            _ => Ok(()),
        }
    }

    fn require(&self, wanted: DataType) -> Result<()> {
        if self.datatype == wanted {
            return Ok(());
        }
        let (actual, wanted) = (name(self.datatype), name(wanted));
        Err(mismatch(format!("is {actual}, not {wanted}")))
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "Tensor({} {:?})",
            name(self.datatype),
            self.shape
        )
    }
}

impl Data<'_> {
    pub const NONE: Self = Self::Borrowed(&[]);

    /// Joins chunks in memory that is aligned for every element.
    pub fn copy_of(chunks: &[impl AsRef<[u8]>]) -> Self {
        const ALIGNMENT: usize = align_of::<u64>();
        let length: usize = chunks.iter().map(|chunk| chunk.as_ref().len()).sum();
        let mut bytes = Vec::<u8>::with_capacity(length + ALIGNMENT);
        let padding = bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        bytes.resize(padding, 0);
        for chunk in chunks {
            bytes.extend_from_slice(chunk.as_ref());
        }
        Self::Owned(Bytes::from(bytes).slice(padding..))
    }
}

pub(crate) fn check_type(room: &v1::LayoutTensor, given: DataType) -> Result<()> {
    if room.datatype() == given {
        return Ok(());
    }
    let fault = format!("is {}, not {}", name(room.datatype()), name(given));
    Err(Error::mismatch(&room.name, fault))
}

/// None for strings. It saturates.
pub(crate) fn byte_size(datatype: DataType, shape: &[usize]) -> Option<usize> {
    Some((shape.iter().copied()).fold(width(datatype)?, usize::saturating_mul))
}

pub(crate) fn shape_to_wire(shape: &[usize]) -> Vec<i64> {
    let convert = |&size| i64::try_from(size).unwrap_or(i64::MAX);
    shape.iter().map(convert).collect()
}

pub(crate) fn shape_from_wire(shape: &[i64]) -> Vec<usize> {
    let convert = |&size| usize::try_from(size).unwrap_or_default();
    shape.iter().map(convert).collect()
}

fn name(datatype: DataType) -> &'static str {
    datatype.as_str_name().trim_start_matches("DATA_TYPE_")
}

fn mismatch(fault: impl fmt::Display) -> Error {
    Error::new(Reason::TensorMismatch, format!("the tensor {fault}"))
}
