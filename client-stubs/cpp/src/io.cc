#include "io.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "messages.h"
#include "pending_request.h"
#include "wire.h"

namespace tensorlease {
namespace internal {
namespace {

bool IsBatched(const v1::ModelInfo& model, const v1::LayoutTensor& input) {
  const auto spec = std::ranges::find(model.inputs(), input.name(), &v1::TensorSpec::name);
  return model.max_batch_size() > 0 && spec != model.inputs().end() && !spec->is_shape_tensor();
}

Error NoRoom(std::string_view name) {
  return Refusal(Reason::kTensorMismatch,
                 "the input " + Quoted(name) +
                     " has no room in the lease. Set it with Write or Bind, or give it room with "
                     "Layout::byte_sizes.",
                 name);
}

}  // namespace

IoState::IoState(LeasePlan plan, std::vector<Hold> parts)
    : plan_(std::move(plan)),
      rounds_(std::make_shared<RoundCounter::element_type>(0)),
      parts_(std::move(parts)) {
  for (const v1::LayoutTensor& planned : plan_.layout->inputs()) {
    Slot& slot = inputs_[planned.name()];
    slot.planned = &planned;
    slot.batched = IsBatched(*plan_.info, planned);
    const Shape shape = FromWire(planned.shape());
    if (HasRoom(planned) || std::ranges::count(shape, 0) > 0) {
      slot.tensor = InRoom(planned, shape);
    }
  }
}

std::unique_lock<std::mutex> IoState::Lock() {
  plan_.session->origin().Check("lease");
  std::unique_lock lock(mutex_);
  if (parts_.empty()) {
    throw Refusal(Reason::kLeaseUnknown, "this lease was released");
  }
  return lock;
}

IoState::Slot& IoState::Find(Slots& slots, std::string_view name) const {
  const auto found = slots.find(name);
  if (found == slots.end()) {
    throw Refusal(Reason::kTensorUnknown,
                  "this lease for " + Quoted(plan_.model->name) + " has no input " + Quoted(name) +
                      "; it has " + ListNames(slots) + ". Outputs are in what Infer returns.",
                  name);
  }
  return found->second;
}

Tensor IoState::InRoom(const v1::LayoutTensor& planned, const Shape& shape) const {
  const DataType datatype = FromWire(planned.datatype());
  const std::size_t room = planned.slice().byte_size();
  const std::size_t needed = ByteSize(datatype, shape);
  if (!HasRoom(planned) && ElementCount(datatype, shape) > 0) {
    throw NoRoom(planned.name());
  }
  if (std::cmp_not_equal(shape.size(), planned.shape_size()) || needed > room) {
    throw Refusal(Reason::kTensorMismatch,
                  "the input " + Quoted(planned.name()) + " was leased as " +
                      Describe(datatype, FromWire(planned.shape())) + ", and cannot hold " +
                      Describe(datatype, shape) + ". " + AdviceFor(planned, shape),
                  planned.name());
  }
  return MakeTensor(InLease(parts_.at(planned.part()), planned.slice().offset(),
                            datatype == DataType::kBytes ? room : needed, datatype, shape));
}

// For a shape that does not fit.
std::string IoState::AdviceFor(const v1::LayoutTensor& planned, const Shape& shape) const {
  const v1::ModelInfo& info = *plan_.info;
  const std::int32_t most = info.stateful() ? 1 : info.max_batch_size();
  if (plan_.split || !IsBatched(info, planned) ||
      std::cmp_not_equal(shape.size(), planned.shape_size()) || shape.at(0) <= most) {
    return "Lease for the largest shape.";
  }
  if (info.stateful() || info.decoupled()) {
    return "The model takes a batch of at most " + std::to_string(most) + ".";
  }
  return "The model's max_batch_size is " + std::to_string(most) +
         ", so lease for the largest shape with Layout::split.";
}

Tensor IoState::Input(std::string_view name) {
  const std::unique_lock lock = Lock();
  const Slot& slot = Find(inputs_, name);
  if (!slot.tensor) {
    throw NoRoom(name);
  }
  return slot.tensor;
}

void IoState::Reshape(const Shapes& shapes) {
  const std::unique_lock lock = Lock();
  ReshapeLocked(shapes);
}

// Works on a copy, so that a refusal changes nothing.
void IoState::ReshapeLocked(const Shapes& shapes) {
  Slots reshaped = inputs_;
  std::optional<std::int64_t> batch;
  for (const auto& [name, shape] : shapes) {
    Slot& slot = Find(reshaped, name);
    slot.tensor = InRoom(*slot.planned, shape);
    slot.elsewhere = false;
    if (slot.batched) {
      batch = shape.at(0);
    }
  }
  for (auto& [name, slot] : reshaped) {
    if (batch && slot.batched && slot.tensor && !slot.elsewhere && !shapes.contains(name)) {
      Shape shape = slot.tensor.shape();
      shape.at(0) = *batch;
      slot.tensor = InRoom(*slot.planned, shape);
    }
  }
  inputs_ = std::move(reshaped);
  encoded_.reset();
}

// Whether a reshape would change neither this input nor the batch size of the others.
bool IoState::IsInRoomAs(const Slot& slot, const Shape& shape) const {
  const auto follows = [&](const auto& entry) {
    const Slot& other = entry.second;
    return !other.batched || !other.tensor || other.elsewhere ||
           other.tensor.shape().at(0) == shape.at(0);
  };
  return slot.tensor && !slot.elsewhere && slot.tensor.shape() == shape &&
         (!slot.batched || std::ranges::all_of(inputs_, follows));
}

void IoState::CheckType(const Slot& slot, const Tensor& source) const {
  const DataType expected = FromWire(slot.planned->datatype());
  if (source.datatype() != expected) {
    throw Refusal(Reason::kTensorMismatch,
                  "the input " + Quoted(slot.planned->name()) + " of " + Quoted(plan_.model->name) +
                      " must be " + ToString(expected) + ", but is " +
                      Describe(source.datatype(), source.shape()) + ". Convert it first.",
                  slot.planned->name());
  }
}

void IoState::Write(std::string_view name, const Tensor& source) {
  const TensorState& from = *StateOf(source);
  const Extent elements = from.Reach(/*writes=*/false);
  std::unique_lock lock = Lock();
  Slot& slot = Find(inputs_, name);
  CheckType(slot, source);
  if (!HasRoom(*slot.planned)) {
    slot.tensor = MakeTensor(OnHeap(BytesOf(elements), from.datatype, from.shape));
    slot.elsewhere = true;
    return;
  }
  if (from.datatype == DataType::kBytes && from.byte_size > slot.planned->slice().byte_size()) {
    throw Refusal(Reason::kTensorMismatch,
                  "the input " + Quoted(name) + " has room for " +
                      std::to_string(slot.planned->slice().byte_size()) +
                      " bytes, and its strings take " + std::to_string(from.byte_size) +
                      ". Raise Layout::byte_sizes.",
                  name);
  }
  if (!IsInRoomAs(slot, from.shape)) {
    ReshapeLocked({{std::string(name), from.shape}});
  }
  const Tensor room = Find(inputs_, name).tensor;
  lock.unlock();
  room.CopyFrom(source);
}

void IoState::Bind(std::string_view name, const Tensor& source) {
  const std::unique_lock lock = Lock();
  Slot& slot = Find(inputs_, name);
  CheckType(slot, source);
  // An output comes back in no lease if it is small, or larger than was expected.
  const TensorState& state = *StateOf(source);
  if (!state.lease && !state.owner) {
    throw Refusal(Reason::kInvalidRequest,
                  "cannot bind " + Quoted(name) + " to borrowed memory. Copy it in with Write.",
                  name);
  }
  slot.tensor = source;
  slot.elsewhere = true;
}

// The request's holds must be the lease's parts.
void IoState::AddTensors(RequestBuilder& request, const Slots& inputs,
                         const std::vector<RequestedOutput>& outputs) const {
  const std::vector<Hold> parts = request.memory.holds;
  for (const auto& [name, slot] : inputs) {
    if (slot.tensor) {
      request.AddInput(name, slot.tensor);
    }
  }
  request.AddOutputs(outputs, *plan_.layout, parts);
  request.CopyOverwrittenInputs();
}

std::shared_ptr<const EncodedTensors> IoState::EncodeTensors() const {
  RequestBuilder request(plan_.session, *plan_.model, {}, Deadline());
  request.memory.holds = parts_;
  AddTensors(request, inputs_, {});
  return std::make_shared<const EncodedTensors>(EncodedTensors{
      request.message.SerializeAsString(), request.memory.accesses, request.NeedsOutputRoom()});
}

RequestBuilder IoState::MakeRequest(const InferOptions& options, Deadline deadline) {
  std::unique_lock lock = Lock();
  RequestBuilder request(plan_.session, *plan_.model, options, deadline);
  request.message.set_model_revision(plan_.layout->model_revision());
  request.message.set_split(options.split || plan_.split);
  request.rounds = rounds_;
  request.own_parts = parts_.size();
  request.memory.holds = parts_;
  const auto lies_elsewhere = [](const auto& input) { return input.second.elsewhere; };
  if (options.outputs.empty() && std::ranges::none_of(inputs_, lies_elsewhere)) {
    if (!encoded_) {
      encoded_ = EncodeTensors();
    }
    request.encoded_tensors = encoded_;
    request.memory.accesses = encoded_->accesses;
    lock.unlock();
  } else {
    const Slots inputs = inputs_;
    // Adding tensors may wait, and other threads on this lease have their own timeouts to keep.
    lock.unlock();
    AddTensors(request, inputs, options.outputs);
  }
  if (request.NeedsOutputRoom()) {
    request.LeaseScratch(0, plan_.model->room_beside_lease);
  }
  return request;
}

std::vector<Hold> IoState::Parts() {
  const std::unique_lock lock = Lock();
  return parts_;
}

void IoState::Release() {
  if (!plan_.session->origin().inherited()) {
    const std::scoped_lock lock(mutex_);
    inputs_.clear();
    parts_.clear();
  }
}

}  // namespace internal

Tensor Io::operator[](std::string_view name) const {
  Tensor input = StateOf(*this)->Input(name);
  StateOf(input)->AwaitAccess(/*writes=*/StateOf(input)->writable);
  return input;
}

void Io::Reshape(const Shapes& shapes) const {
  StateOf(*this)->Reshape(shapes);
}

void Io::Write(std::string_view name, const Tensor& source) const {
  StateOf(*this)->Write(name, source);
}

void Io::Bind(std::string_view name, const Tensor& source) const {
  StateOf(*this)->Bind(name, source);
}

Result Io::Infer(const InferOptions& options) const {
  return internal::PendingRequest::Run(
      StateOf(*this)->MakeRequest(options, internal::Deadline(options.timeout)));
}

Future Io::InferAsync(const InferOptions& options) const {
  internal::IoState& state = *StateOf(*this);
  return internal::PendingRequest::Start(
      state.plan().model->keeper, state.MakeRequest(options, internal::Deadline(options.timeout)));
}

bool Io::Settle(Duration timeout) const {
  const std::vector<internal::Hold> parts = StateOf(*this)->Parts();
  std::vector<internal::Access> everything;
  everything.reserve(parts.size());
  for (const internal::Hold& part : parts) {
    everything.push_back(
        {.lease = part->info.id, .byte_size = part->info.byte_size, .writes = true});
  }
  if (!parts.front()->pins->Await(everything, internal::Deadline(timeout))) {
    return false;
  }
  // From here on the caller may write through older views, or have another process write.
  for (const internal::Hold& part : parts) {
    if (part->private_copy.in_use()) {
      if (part->gpu != nullptr) {
        part->gpu->AwaitAllStreams();
      }
      part->private_copy.CopyToLease(everything);
    }
  }
  return true;
}

std::vector<LeaseInfo> Io::leases() const {
  std::vector<LeaseInfo> leases;
  for (const internal::Hold& part : StateOf(*this)->Parts()) {
    leases.push_back(part->info);
  }
  return leases;
}

void Io::Release() const {
  StateOf(*this)->Release();
}

}  // namespace tensorlease
