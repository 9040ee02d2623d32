#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>

#include <boost/json.hpp>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/connection.h"
#include "cli/elements.h"
#include "cli/inputs.h"
#include "cli/outputs.h"
#include "cli/terminal.h"

namespace tensorlease::daemon {
namespace {

namespace json = boost::json;

// An ensemble's description does not show whether its steps take text ids, so they are looked into.
Result<bool> TakesTextIds(Connection& connection, const v1::DescribeModelResponse& described,
                          Duration timeout) {
  const json::value config = json::parse(described.config_json());
  json::error_code absent;
  if (const json::value* steps = config.find_pointer("/ensemble_scheduling/step", absent)) {
    for (const json::value& step : steps->as_array()) {
      const auto name = json::value_to<std::string>(step.at("model_name"));
      ASSIGN_OR_RETURN(inner, connection.DescribeModel(name, "", timeout));
      ASSIGN_OR_RETURN(takes_text, TakesTextIds(connection, inner, timeout));
      if (takes_text) {
        return true;
      }
    }
  }
  // Of the controls, only the one for the id has a type.
  const json::value* controls = config.find_pointer("/sequence_batching/control_input", absent);
  return controls != nullptr &&
         json::serialize(*controls).find("\"TYPE_STRING\"") != std::string::npos;
}

Result<> SetSequence(Connection& connection, const v1::DescribeModelResponse& described,
                     const Options& options, v1::InferRequest& request) {
  if (!options.sequence.empty()) {
    ASSIGN_OR_RETURN(takes_text, TakesTextIds(connection, described, options.time_limit));
    v1::Sequence& sequence = *request.mutable_sequence();
    sequence.set_shared(true);
    sequence.set_text_id(ValidUtf8(options.sequence));
    // "007" is text, or it would name the same sequence as "7".
    uint64_t id = 0;
    if (!takes_text && absl::SimpleAtoi(options.sequence, &id) &&
        std::to_string(id) == options.sequence) {
      sequence.set_id(id);
    }
    request.set_sequence_start(options.start);
    request.set_sequence_end(options.end);
  } else if (described.model().stateful()) {
    request.mutable_sequence()->set_handle(1);
    request.set_sequence_start(true);
    request.set_sequence_end(true);
  }
  return {};
}

// Rewords the daemon's advice to name command-line flags instead of API fields.
Failure NameFlags(Error error) {
  std::string& message = *error.mutable_message();
  if (error.reason() == v1::REASON_SEQUENCE_NOT_STARTED ||
      error.reason() == v1::REASON_SEQUENCE_LOST) {
    message += ". Use --start.";
  } else if (error.reason() == v1::REASON_TENSOR_MISMATCH) {
    absl::StrReplaceAll({{"the option split", "--split"}}, &message);
  }
  return Failure(std::move(error));
}

Result<v1::InferRequest> BuildRequest(const Options& options, const v1::ModelInfo& model) {
  v1::InferRequest request;
  request.set_model(model.name());
  request.set_version(ValidUtf8(options.version));
  request.set_timeout_us(options.time_limit.count());
  // The outputs would only be read back through the socket, so a lease for them saves nothing.
  request.set_inline_limit(UINT64_MAX);
  request.set_split(options.split);
  for (const auto& [name, value] : options.headers) {
    (*request.mutable_headers())[name] = value;
  }
  ASSIGN_OR_RETURN(inputs, MatchInputs(options.inputs, model));
  for (const InputArgument& input : inputs) {
    ASSIGN_OR_RETURN(tensor, LoadInput(input));
    *request.add_inputs() = std::move(tensor);
  }
  for (const std::string& name : options.outputs) {
    request.add_outputs()->set_name(ValidUtf8(name));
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
    ASSIGN_OR_RETURN(lease, connection.Lease(size, v1::MEMORY_KIND_HOST));
    RETURN_IF_ERROR(connection.Write(lease.id(), input.data()));
    input.mutable_slice()->set_lease_id(lease.id());
    input.mutable_slice()->set_byte_size(size);
  }
  return {};
}

// `number` tells apart the responses of a decoupled model, and is empty for any other.
Result<> Deliver(const v1::InferResponse& response, const std::string& number,
                 const std::string& folder) {
  if (!number.empty() && folder.empty()) {
    fmt::print("# response {}\n", number);
  }
  for (const v1::Tensor& output : response.outputs()) {
    RETURN_IF_ERROR(CheckElements(output));
    if (!folder.empty()) {
      RETURN_IF_ERROR(SaveOutput(output, folder, number.empty() ? "" : "." + number));
    } else {
      fmt::print("{}\n{}\n", FormatHeading(output), FormatElements(output));
    }
  }
  // Whoever reads from a pipe should see each response as it comes.
  return FlushOutput();
}

}  // namespace

Result<Exit> RunInfer(const Options& options) {
  ASSIGN_OR_RETURN(connection, Connection::Open(options.socket));
  ASSIGN_OR_RETURN(described,
                   connection.DescribeModel(options.model, options.version, options.time_limit));
  ASSIGN_OR_RETURN(request, BuildRequest(options, described.model()));
  RETURN_IF_ERROR(SetSequence(connection, described, options, request));
  if (!options.save_folder.empty()) {
    RETURN_IF_ERROR(PrepareFolder(options.save_folder));
  }

  RETURN_IF_ERROR(connection.OpenSession("tensorlease infer"));
  RETURN_IF_ERROR(LeaseLargeInputs(connection, request));
  const bool decoupled = described.model().decoupled();
  uint64_t count = 0;
  const auto deliver = [&](const v1::InferResponse& response) {
    const std::string number = decoupled ? std::to_string(count++) : "";
    return Deliver(response, number, options.save_folder);
  };
  const Result<> ran = decoupled ? connection.InferStream(std::move(request), deliver)
                                 : connection.Call(&Api::Infer, request).and_then(deliver);
  return ran ? Result<Exit>(Exit::kSuccess) : NameFlags(ran.error());
}

}  // namespace tensorlease::daemon
