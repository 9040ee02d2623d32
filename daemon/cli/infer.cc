#include <algorithm>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/connection.h"
#include "cli/elements.h"
#include "cli/inputs.h"
#include "cli/outputs.h"
#include "cli/terminal.h"

namespace tensorlease::daemon {
namespace {

Result<v1::InferRequest> BuildRequest(const InferOptions& options, const v1::ModelInfo& model) {
  v1::InferRequest request;
  request.set_model(model.name());
  request.set_version(ValidUtf8(options.version));
  request.set_timeout_us(options.timeout.count());
  auto inputs = MatchInputs(options.inputs, model);
  RETURN_IF_ERROR(inputs);
  for (const InputFile& input : *inputs) {
    auto tensor = LoadInput(input);
    RETURN_IF_ERROR(tensor);
    *request.add_inputs() = std::move(*tensor);
  }
  for (const std::string& name : options.outputs) {
    request.add_outputs()->set_name(ValidUtf8(name));
  }
  if (model.stateful()) {
    request.mutable_sequence()->set_handle(1);
    request.set_sequence_start(true);
    request.set_sequence_end(true);
  }
  return request;
}

// Moves inputs into leases until the rest fit inline, where they need no room in /dev/shm.
Result<> LeaseLargeInputs(Connection& connection, v1::InferRequest& request) {
  // Well below the API's limit on a request.
  uint64_t room = uint64_t{16} << 20;
  for (v1::Tensor& input : *request.mutable_inputs()) {
    const uint64_t size = input.data().size();
    if (size <= room) {
      room -= size;
      continue;
    }
    const auto lease = connection.Lease(size, v1::MEMORY_KIND_HOST);
    RETURN_IF_ERROR(lease);
    RETURN_IF_ERROR(connection.Write(lease->id(), input.data()));
    input.mutable_slice()->set_lease_id(lease->id());
    input.mutable_slice()->set_byte_size(size);
  }
  return {};
}

// `number` tells apart the responses of a decoupled model, and is empty for any other.
Result<> Deliver(Connection& connection, v1::InferResponse& response, const std::string& number,
                 const std::optional<std::string>& folder) {
  if (!number.empty() && !folder) {
    fmt::print("# response {}\n", number);
  }
  for (v1::Tensor& output : *response.mutable_outputs()) {
    if (output.has_slice()) {
      auto bytes = connection.Read(output.slice());
      RETURN_IF_ERROR(bytes);
      output.set_data(std::move(*bytes));
    }
    RETURN_IF_ERROR(CheckElements(output));
    if (folder) {
      RETURN_IF_ERROR(SaveOutput(output, *folder, number.empty() ? "" : "." + number));
    } else {
      fmt::print("{}\n{}\n", FormatHeading(output), FormatElements(output));
    }
  }
  // Whoever reads from a pipe should see each response as it comes.
  return FlushOutput();
}

}  // namespace

Result<Exit> RunInfer(const InferOptions& options) {
  auto connection = Connection::Open(options.socket);
  RETURN_IF_ERROR(connection);
  auto described = connection->DescribeModel(
      options.model, options.version,
      options.timeout == Duration::zero() ? kCallTimeout : std::min(options.timeout, kCallTimeout));
  RETURN_IF_ERROR(described);
  auto request = BuildRequest(options, described->model());
  RETURN_IF_ERROR(request);
  if (options.save_folder) {
    RETURN_IF_ERROR(PrepareFolder(*options.save_folder));
  }

  RETURN_IF_ERROR(connection->OpenSession("tensorlease infer"));
  RETURN_IF_ERROR(LeaseLargeInputs(*connection, *request));
  const bool decoupled = described->model().decoupled();
  uint64_t count = 0;
  const auto deliver = [&](v1::InferResponse& response) {
    const std::string number = decoupled ? std::to_string(count++) : "";
    return Deliver(*connection, response, number, options.save_folder);
  };
  RETURN_IF_ERROR(connection->Infer(std::move(*request), decoupled, deliver));
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
