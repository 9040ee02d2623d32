// What a client sends: frames, requests, layouts, and strings in its lease.

#include <algorithm>
#include <map>

#include "api/checks.h"
#include "api/native/layout.h"
#include "api/transport/lane.h"
#include "broker/arithmetic.h"
#include "broker/fake_memory.h"
#include "broker/models.h"
#include "target.h"
#include "upstream/grpc/wire.h"
#include "upstream/http/wire.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

template <typename Message>
std::string Serialised(const std::string& text) {
  return FromText<Message>(text).SerializeAsString();
}

const std::vector<Model>& Models() {
  static const std::vector<Model> models = {
      ModelFromText(R"(name: "plain"
        inputs { name: "a" datatype: DATA_TYPE_INT32 shape: [-1, 2] }
        inputs { name: "s" datatype: DATA_TYPE_BYTES shape: -1 optional: true }
        outputs { name: "a" datatype: DATA_TYPE_FP64 shape: [-1, -1] }
        outputs { name: "y" datatype: DATA_TYPE_BYTES shape: 2 })"),
      ModelFromText(R"(name: "batched" max_batch_size: 8
        inputs { name: "a" datatype: DATA_TYPE_UINT8 shape: [-1, -1, -1] }
        inputs { name: "s" datatype: DATA_TYPE_INT32 shape: 2 is_shape_tensor: true }
        outputs { name: "y" datatype: DATA_TYPE_FP16 shape: [-1, 3] })"),
      ModelFromText(R"(name: "stateful" max_batch_size: 8 stateful: true
        inputs { name: "a" datatype: DATA_TYPE_UINT8 shape: [-1, -1, -1] }
        inputs { name: "s" datatype: DATA_TYPE_INT32 shape: 2 is_shape_tensor: true }
        outputs { name: "y" datatype: DATA_TYPE_FP16 shape: [-1, 3] })"),
  };
  return models;
}

std::vector<std::string> ReadFrames(std::string_view input, size_t piece_size) {
  std::vector<std::string> outcomes;
  Inbox inbox(Inbox::kLane);
  for (size_t start = 0; start < input.size(); start += piece_size) {
    inbox.Append(input.substr(start, piece_size));
    while (const std::optional<Inbox::Prefix> prefix = inbox.Next()) {
      if (prefix->length > kMaxRequestBytes) {
        inbox.Drop();
        outcomes.emplace_back("refused");
      } else if (inbox.Missing() > 0) {
        break;
      } else {
        const Result<v1::Frame> frame = ParseFrame(inbox.Take());
        outcomes.push_back(Accepted(frame) ? frame->SerializeAsString() : "refused");
      }
    }
  }
  return outcomes;
}

bool RunFrames(std::string_view input) {
  const std::vector<std::string> outcomes = ReadFrames(input, input.size());
  Expect(ReadFrames(input, 1 + (input.size() % 7)) == outcomes,
         "frames are the same however the stream is cut");
  return !outcomes.empty() && std::ranges::count(outcomes, "refused") == 0;
}

void Encode(const v1::InferRequest& request) {
  Dispatch dispatch;
  std::map<LeaseId, std::string>& regions = dispatch.region_names;
  for (const v1::Tensor& input : request.inputs()) {
    regions[LeaseId{input.slice().lease_id()}] = "region";
  }
  for (const v1::RequestedOutput& output : request.outputs()) {
    regions[LeaseId{output.slice().lease_id()}] = "region";
  }
  const Submission submission = {
      .request = request, .dispatch = dispatch, .headers = AllHeaders(request)};
  inference::ModelInferRequest parsed;
  Expect(EncodeForGrpc(submission).ParseInto(parsed), "Triton can parse the request");
  if (SuitsHttp(submission)) {
    const std::string encoded = EncodeForHttp(submission);
    const std::string_view head = std::string_view(encoded).substr(0, encoded.find("\r\n\r\n"));
    const auto own_headers = std::ssize(submission.headers);
    const int length_headers =
        std::ranges::all_of(request.inputs(), &v1::Tensor::has_slice) ? 1 : 2;
    Expect(std::ranges::count(head, '\n') == 1 + length_headers + own_headers,
           "no header breaks out of its line");
  }
}

bool RunRequest(v1::InferRequest request, const Model& model, bool streaming) {
  if (!Accepted(CheckHeaders(request, {})) ||
      !Accepted(CheckAgainstModel(request, model, streaming))) {
    return false;
  }
  NormaliseRequest(request, model);
  for (const v1::Tensor& input : request.inputs()) {
    const uint64_t given = input.has_slice() ? input.slice().byte_size() : input.data().size();
    Expect(FixedByteSize(input.datatype(), ShapeOf(input)).value_or(given) == given,
           "an input goes upstream with its exact size");
  }
  Encode(request);
  return true;
}

bool RunRequests(std::string_view input) {
  v1::InferRequest request;
  if (!Parse(input, request) || !Accepted(CheckRequest(request))) {
    return false;
  }
  bool accepted = false;
  for (const Model& model : Models()) {
    accepted |= RunRequest(request, model, /*streaming=*/false);
    accepted |= RunRequest(request, model, /*streaming=*/true);
  }
  return accepted;
}

void ExpectSound(const v1::Layout& layout) {
  std::multimap<uint32_t, ByteRange> taken;
  for (const auto* tensors : {&layout.inputs(), &layout.outputs()}) {
    for (const v1::LayoutTensor& tensor : *tensors) {
      if (!tensor.has_slice()) {
        continue;
      }
      const ByteRange range = {tensor.slice().offset(), tensor.slice().byte_size()};
      Expect(range.offset % kHostAlignment == 0, "a slice is aligned");
      Expect(range.End() <= layout.parts().at(tensor.part()).byte_size(), "it lies in its part");
      Expect(range.size >= FixedByteSize(tensor.datatype(), ShapeOf(tensor)).value_or(0),
             "it holds its tensor");
      for (const auto& [part, other] : taken) {
        Expect(part != tensor.part() || !range.Overlaps(other), "it overlaps no other");
      }
      taken.emplace(tensor.part(), range);
    }
  }
}

bool RunLayouts(std::string_view input) {
  v1::LayoutSpec spec;
  if (!Parse(input, spec) || !Accepted(CheckLayoutSpec(spec))) {
    return false;
  }
  bool accepted = false;
  for (const Model& model : Models()) {
    if (const Result<v1::Layout> layout = PlanLayout(spec, model); Accepted(layout)) {
      ExpectSound(*layout);
      accepted = true;
    }
  }
  return accepted;
}

// The first byte is the number of strings.
bool RunStrings(std::string_view input) {
  constexpr uint64_t kOffset = 3;
  if (input.empty()) {
    return false;
  }
  const std::string_view data = input.substr(1);
  v1::Tensor tensor;
  tensor.add_shape(static_cast<uint8_t>(input.front()));
  tensor.mutable_slice()->set_offset(kOffset);
  tensor.mutable_slice()->set_byte_size(data.size());
  FakeMemory memory({});
  const auto lease = memory.Allocate({.name = "lease", .byte_size = kOffset + data.size()}).value();
  Expect(lease->Write(kOffset, data).has_value(), "the strings fit their lease");

  const Result<uint64_t> sent_inline = MeasureStrings(tensor, data);
  const Result<uint64_t> in_lease = MeasureStrings(tensor, *lease);
  Expect(Accepted(sent_inline) == Accepted(in_lease), "strings are judged alike wherever they lie");
  Expect(!in_lease || (*in_lease == *sent_inline && *in_lease <= data.size()),
         "strings end within their bytes");
  return in_lease.has_value();
}

}  // namespace

FuzzTarget FramesTarget() {
  std::string frames;
  for (const char* frame : {R"(call: 1 method: "Infer" window: 4 request: "\x12\x01m")",
                            "call: 1 credit: 2", "call: 300 cancel: true"}) {
    frames += EncodeFrame(FromText<v1::Frame>(frame));
  }
  return {.run = RunFrames, .seeds = {frames}};
}

FuzzTarget RequestsTarget() {
  const std::string plain = Serialised<v1::InferRequest>(R"(session: "token" model: "plain"
      inputs { name: "a" shape: [1, 2] data: "12345678" }
      inputs { name: "s" datatype: DATA_TYPE_BYTES shape: 2 data: "\1\0\0\0x\0\0\0\0" }
      outputs { name: "y" slice { lease_id: 1 offset: 64 byte_size: 64 } }
      outputs { name: "a" classification: 2 }
      parameters { key: "mode" value { string_value: "fast" } }
      traceparent: "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01" tracestate: "a=b")");
  const std::string step = Serialised<v1::InferRequest>(R"(session: "token" model: "stateful"
      version: "1" id: "frame" sequence { text_id: "lobby" } sequence_start: true
      inputs { name: "a" shape: [1, 3, 4] slice { lease_id: 1 byte_size: 64 } }
      inputs { name: "s" shape: 2 data: "12345678" }
      outputs { name: "y" slice { lease_id: 2 byte_size: 12 } })");
  const std::string in_place = Serialised<v1::InferRequest>(R"(session: "token" model: "plain"
      inputs { name: "a" shape: [1, 2] slice { lease_id: 1 byte_size: 8 } }
      inputs { name: "s" shape: 2 slice { lease_id: 1 offset: 64 byte_size: 9 } })");
  return {RunRequests, {plain, step, in_place}, &v1::InferRequest::default_instance()};
}

FuzzTarget LayoutsTarget() {
  const std::string plain = Serialised<v1::LayoutSpec>(R"(model: "plain"
      tensors { name: "a" shape: [5, 2] placement { memory: MEMORY_KIND_CUDA device: "GPU-1" } }
      tensors { name: "a" shape: [5, 7] is_output: true }
      tensors { name: "s" shape: 3 byte_size: 100 })");
  const std::string batched = Serialised<v1::LayoutSpec>(R"(model: "batched" outputs: "y"
      tensors { name: "a" shape: [8, 640, 640] } placement { memory: MEMORY_KIND_AUTO })");
  return {RunLayouts, {plain, batched}, &v1::LayoutSpec::default_instance()};
}

FuzzTarget StringsTarget() {
  using std::string_literals::operator""s;
  // A lease is read 16 KiB at a time. The second prefix here lies across that edge.
  const std::string across = "\2\xFA\x3F\0\0"s + std::string(0x3FFA, 'x') + "\1\0\0\0y"s;
  return {.run = RunStrings, .seeds = {"\3\2\0\0\0hi\0\0\0\0\1\0\0\0! and slack"s, across}};
}

}  // namespace tensorlease::daemon
