package tensorlease

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/bits"
	"strings"
	"unsafe"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

// A DataType is the type of a tensor's elements.
type DataType pb.DataType

// Triton's data types.
const (
	Bool   = DataType(pb.DataType_DATA_TYPE_BOOL)
	Uint8  = DataType(pb.DataType_DATA_TYPE_UINT8)
	Uint16 = DataType(pb.DataType_DATA_TYPE_UINT16)
	Uint32 = DataType(pb.DataType_DATA_TYPE_UINT32)
	Uint64 = DataType(pb.DataType_DATA_TYPE_UINT64)
	Int8   = DataType(pb.DataType_DATA_TYPE_INT8)
	Int16  = DataType(pb.DataType_DATA_TYPE_INT16)
	Int32  = DataType(pb.DataType_DATA_TYPE_INT32)
	Int64  = DataType(pb.DataType_DATA_TYPE_INT64)
	FP16   = DataType(pb.DataType_DATA_TYPE_FP16)
	BF16   = DataType(pb.DataType_DATA_TYPE_BF16)
	FP32   = DataType(pb.DataType_DATA_TYPE_FP32)
	FP64   = DataType(pb.DataType_DATA_TYPE_FP64)
	Bytes  = DataType(pb.DataType_DATA_TYPE_BYTES) // strings
)

// String returns Triton's name for the type, such as "FP32".
func (t DataType) String() string {
	return strings.TrimPrefix(pb.DataType(t).String(), "DATA_TYPE_")
}

// Size returns the bytes in one element, or 0 for [Bytes].
func (t DataType) Size() int {
	switch t {
	case Bool, Uint8, Int8:
		return 1
	case Uint16, Int16, FP16, BF16:
		return 2
	case Uint32, Int32, FP32:
		return 4
	case Uint64, Int64, FP64:
		return 8
	}
	return 0
}

// Float16 holds the bits of an [FP16] element.
type Float16 uint16

// BFloat16 holds the bits of a [BF16] element.
type BFloat16 uint16

// Element is the Go type of each [DataType] but [Bytes].
type Element interface {
	bool | uint8 | uint16 | uint32 | uint64 | int8 | int16 | int32 | int64 |
		Float16 | BFloat16 | float32 | float64
}

func dataTypeOf[T Element]() DataType {
	switch any(*new(T)).(type) {
	case bool:
		return Bool
	case uint8:
		return Uint8
	case uint16:
		return Uint16
	case uint32:
		return Uint32
	case uint64:
		return Uint64
	case int8:
		return Int8
	case int16:
		return Int16
	case int32:
		return Int32
	case int64:
		return Int64
	case Float16:
		return FP16
	case BFloat16:
		return BF16
	case float32:
		return FP32
	default:
		return FP64
	}
}

// A Tensor is an input or an output. Make one with [NewTensor] or [NewStrings], or from raw bytes.
type Tensor struct {
	DataType DataType
	Shape    []int64 // with the batch dimension, if the model batches
	// Data is row-major, little-endian and without padding. It is nil for an output in GPU memory.
	Data []byte
}

// Tensors holds inputs or outputs by name.
type Tensors map[string]Tensor

// NewTensor returns a tensor that shares the memory of values. With no shape, it is a vector.
func NewTensor[T Element](values []T, shape ...int64) Tensor {
	return Tensor{dataTypeOf[T](), shapeOrVector(shape, len(values)), bytesOf(values)}
}

// NewStrings returns a [Bytes] tensor. With no shape, it is a vector.
func NewStrings[S string | []byte](values []S, shape ...int64) Tensor {
	var data []byte
	for _, value := range values {
		data = binary.LittleEndian.AppendUint32(data, uint32(len(value)))
		data = append(data, value...)
	}
	return Tensor{Bytes, shapeOrVector(shape, len(values)), data}
}

// Values returns a tensor's elements, which share its memory if that is aligned for T.
func Values[T Element](tensor Tensor) ([]T, error) { return valuesOf[T]("", tensor) }

// Strings returns a copy of the elements of a [Bytes] tensor.
func (t Tensor) Strings() ([]string, error) { return stringsOf("", t) }

func valuesOf[T Element](name string, tensor Tensor) ([]T, error) {
	wanted := dataTypeOf[T]()
	if tensor.DataType != wanted {
		return nil, mismatch(name, "is %v, not %v", tensor.DataType, wanted)
	}
	if err := tensor.checkSize(name); err != nil {
		return nil, err
	}
	count := len(tensor.Data) / wanted.Size()
	start := unsafe.Pointer(unsafe.SliceData(tensor.Data))
	if count > 0 && uintptr(start)%uintptr(wanted.Size()) == 0 {
		return unsafe.Slice((*T)(start), count), nil
	}
	values := make([]T, count)
	copy(bytesOf(values), tensor.Data)
	return values, nil
}

func stringsOf(name string, tensor Tensor) ([]string, error) {
	const prefix = 4
	if tensor.DataType != Bytes {
		return nil, mismatch(name, "is %v, not %v", tensor.DataType, Bytes)
	}
	values := []string{}
	rest := tensor.Data
	for len(rest) >= prefix {
		end := prefix + uint64(binary.LittleEndian.Uint32(rest))
		if end > uint64(len(rest)) {
			break
		}
		values, rest = append(values, string(rest[prefix:end])), rest[end:]
	}
	if count, _ := product(1, tensor.Shape); len(rest) > 0 || len(values) != count {
		return nil, mismatch(name, "does not hold the strings of shape %s, each after its length",
			formatShape(tensor.Shape))
	}
	return values, nil
}

// checkSize compares the data with the shape. The daemon does so for strings.
func (t Tensor) checkSize(name string) error {
	size, err := byteSize(name, t.DataType, t.Shape)
	if err == nil && t.DataType != Bytes && size != len(t.Data) {
		return mismatch(name, "has %d bytes, but %v %s takes %d", len(t.Data), t.DataType, formatShape(t.Shape), size)
	}
	return err
}

func byteSize(name string, dataType DataType, shape []int64) (int, error) {
	size, ok := product(dataType.Size(), shape)
	if !ok {
		return 0, mismatch(name, "cannot have the shape %s", formatShape(shape))
	}
	return size, nil
}

// product multiplies by each dimension, unless one is negative or the result overflows.
func product(factor int, shape []int64) (int, bool) {
	for _, dimension := range shape {
		high, low := bits.Mul64(uint64(factor), uint64(dimension))
		if dimension < 0 || high != 0 || low > math.MaxInt {
			return 0, false
		}
		factor = int(low)
	}
	return factor, true
}

func bytesOf[T Element](values []T) []byte {
	start := unsafe.Pointer(unsafe.SliceData(values))
	return unsafe.Slice((*byte)(start), len(values)*dataTypeOf[T]().Size())
}

func shapeOrVector(shape []int64, count int) []int64 {
	if shape == nil {
		return []int64{int64(count)}
	}
	return shape
}

// formatShape writes a shape as the daemon does.
func formatShape(shape []int64) string { return strings.ReplaceAll(fmt.Sprint(shape), " ", ", ") }
