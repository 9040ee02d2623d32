package tensorlease

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	pb "github.com/tensorlease/tensorlease/client-stubs/go/tensorleasev1"
)

func TestValuesShareTheTensorsMemory(t *testing.T) {
	original := []float32{1, 2, 3, 4}
	values, err := Values[float32](NewTensor(original, 2, 2))
	if err != nil || &values[0] != &original[0] || len(values) != 4 {
		t.Errorf("got %v, %v", values, err)
	}
}

func TestMisalignedValuesAreCopied(t *testing.T) {
	data := NewTensor([]int32{1 << 8, 0}).Data[1:5]
	values, err := Values[int32](Tensor{Int32, []int64{1}, data})
	data[0] = 2
	if err != nil || !slices.Equal(values, []int32{1}) {
		t.Errorf("got %v, %v", values, err)
	}
}

func TestUnsoundTensorsAreRefused(t *testing.T) {
	for complaint, tensor := range map[string]Tensor{
		"is FP32, not INT32":                     NewTensor([]float32{1}),
		"has 4 bytes, but INT32 [2, 3] takes 24": NewTensor([]int32{1}, 2, 3),
		"cannot have the shape [-1]":             NewTensor([]int32{1}, -1),
		"cannot have the shape [4294967296":      NewTensor([]int32{}, 1<<32, 1<<32),
	} {
		_, err := Values[int32](tensor)
		if !errors.Is(err, ErrTensorMismatch) || !strings.Contains(err.Error(), complaint) {
			t.Errorf("wanted %q, got %v", complaint, err)
		}
	}
}

func TestStringsSurviveAndDamageIsNoticed(t *testing.T) {
	original := []string{"", "a\x00", "é\xff"}
	tensor := NewStrings(original)
	if values, err := tensor.Strings(); err != nil || !slices.Equal(values, original) {
		t.Errorf("got %q, %v", values, err)
	}
	for length := range tensor.Data {
		if _, err := (Tensor{Bytes, tensor.Shape, tensor.Data[:length]}).Strings(); err == nil {
			t.Errorf("the first %d bytes passed", length)
		}
	}
}

func TestEveryReasonOfTheProtoHasAConstant(t *testing.T) {
	source, err := os.ReadFile("errors.go")
	if err != nil {
		t.Fatal(err)
	}
	for name, value := range pb.Reason_value {
		if value != 0 && !strings.Contains(string(source), "Reason(pb.Reason_"+name+")") {
			t.Errorf("errors.go lacks %s", name)
		}
	}
}
