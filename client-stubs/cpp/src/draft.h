// A request that is being put together: its message, and the memory that the message names.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "deadline.h"
#include "ledger.h"
#include "session.h"
#include "tensor_state.h"
#include "tensorlease/request.h"

namespace tensorlease::internal {

// The memory that a request names.
struct Footprint {
  std::vector<Hold> holds;
  std::vector<Access> accesses;
  std::vector<Tensor> inputs_in_place;
};

struct Draft {
  Draft(std::shared_ptr<Session> session, const ModelState& model, const InferOptions& options,
        Deadline deadline);

  // Names a tensor in one of the session's leases where it lies. Any other travels inline.
  void AddInput(const std::string& name, const Tensor& tensor);
  // Asks for the `wanted` outputs, or else all of the layout's. Each goes where the caller said,
  // or else in its room in `parts`, if it has any.
  void AddOutputs(const std::vector<RequestedOutput>& wanted, const v1::Layout& layout,
                  const std::vector<Hold>& parts);
  // Moves each input that an output would overwrite to a pooled lease.
  void CopyOverwrittenInputs();
  // Copies a tensor into a lease that nothing else uses.
  Tensor CopyInto(const Hold& lease, std::uint64_t offset, const TensorState& input) const;
  // For a model that has changed: keeps the inputs as they lie and drops all else that came from
  // the layout, so that the request can be sent again at once, from any thread.
  void DropPlan();

  std::shared_ptr<Session> session;
  v1::InferRequest message;
  Deadline deadline;
  std::stop_token cancel;
  void* cuda_stream = nullptr;

  Footprint footprint;

  // For Model::Infer: the pooled lease that outputs are written to. Those below `copy_below` bytes
  // are copied out, so that a small result which the caller keeps does not keep a large lease.
  std::uint64_t scratch_lease = 0;
  std::size_t copy_below = 0;
  bool may_resend = false;
  bool outputs_were_named = false;

  // For Io::Infer: its own leases, their counter, and this request's value of it.
  std::vector<std::uint64_t> overwritten_leases;
  RoundCounter rounds;
  std::uint64_t round = 0;

  // For a step of a sequence: its place among the others, whether some may still be on their way to
  // the daemon, and who is told the number that it is sent with, and its end.
  std::shared_ptr<CallOrder> order;
  bool in_order = false;
  std::function<void(std::uint64_t number)> on_send;
  std::function<void(std::uint64_t number, const std::optional<Error>&)> on_finish;

 private:
  void Use(const Hold& hold, const Access& access, v1::Slice& slice);
  void AddOutput(const RequestedOutput& wanted, const v1::LayoutTensor* planned,
                 const std::vector<Hold>& parts);
};

// Copies the inputs into pooled leases, and gives the outputs room there unless `streaming`.
Draft Stage(const std::shared_ptr<Session>& session, const ModelState& model, const Tensors& inputs,
            const InferOptions& options, Deadline deadline, bool streaming = false);

// The error for an input that is not of the model's type. Nothing is ever cast.
Error WrongType(const std::string& model, const v1::LayoutTensor& expected,
                const TensorState& given);

}  // namespace tensorlease::internal
