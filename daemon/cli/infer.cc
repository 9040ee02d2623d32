#include <algorithm>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/connection.h"
#include "cli/elements.h"
#include "cli/inputs.h"
#include "cli/npy.h"
#include "cli/output_files.h"
#include "cli/tensor_text.h"
#include "cli/transfer.h"
#include "config/quantity.h"

namespace tensorlease::daemon {
namespace {

Result<v1::InferRequest> BuildRequest(const InferOptions& options, const v1::ModelInfo& model) {
  v1::InferRequest request;
  request.set_model(model.name());
  request.set_version(ValidUtf8(options.version));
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

Result<> Save(const v1::Tensor& output, const std::filesystem::path& path) {
  const NpyFile file = FormatNpy(output);
  RETURN_IF_ERROR(SaveFile(path, file.bytes));
  fmt::print("{}  {}{}\n", FormatHeading(output), Printable(path.string()),
             file.pickled ? "  (load it with allow_pickle=True)" : "");
  return {};
}

// Prints or saves an output. `suffix` tells apart the files of a decoupled model's responses.
Result<> Deliver(const InferOptions& options, const v1::Tensor& output, std::string_view suffix) {
  RETURN_IF_ERROR(CheckElements(output));
  if (!options.save_folder) {
    fmt::print("{}\n{}\n", FormatHeading(output), FormatElements(output));
    return {};
  }
  const std::string name = fmt::format("{}{}.npy", FileStem(output.name()), suffix);
  return Save(output, std::filesystem::path(*options.save_folder) / name);
}

Result<> InferOnce(Connection& connection, const v1::InferRequest& request,
                   const InferOptions& options) {
  auto response = connection.Infer(request);
  RETURN_IF_ERROR(response);
  for (v1::Tensor& output : *response->mutable_outputs()) {
    RETURN_IF_ERROR(FetchOutput(connection, request.session(), output));
    RETURN_IF_ERROR(Deliver(options, output, ""));
  }
  return {};
}

Result<> InferMany(Connection& connection, v1::InferRequest request, const InferOptions& options) {
  uint64_t number = 0;
  const auto receive = [&](const v1::InferResponse& response) -> Result<> {
    if (!options.save_folder) {
      fmt::print("# response {}\n", number);
    }
    for (const v1::Tensor& output : response.outputs()) {
      RETURN_IF_ERROR(Deliver(options, output, fmt::format(".{}", number)));
    }
    ++number;
    // Whoever reads from a pipe should see each response as it comes.
    return FlushOutput();
  };
  return connection.InferStream(std::move(request), receive);
}

}  // namespace

Result<Exit> RunInfer(const InferOptions& options) {
  const Result<Duration> timeout = ParseDuration(options.timeout.value_or("0"));
  RETURN_IF_ERROR(timeout);
  auto connection = Connection::Open(options.socket);
  RETURN_IF_ERROR(connection);
  auto described = connection->DescribeModel(
      options.model, options.version,
      *timeout == Duration::zero() ? kCallTimeout : std::min(*timeout, kCallTimeout));
  RETURN_IF_ERROR(described);
  auto request = BuildRequest(options, described->model());
  RETURN_IF_ERROR(request);
  if (options.save_folder) {
    RETURN_IF_ERROR(PrepareFolder(*options.save_folder));
  }

  auto session = connection->OpenSession("tensorlease infer");
  RETURN_IF_ERROR(session);
  request->set_session(*session);
  request->set_timeout_us(timeout->count());
  RETURN_IF_ERROR(LeaseLargeInputs(*connection, *request));
  RETURN_IF_ERROR(described->model().decoupled()
                      ? InferMany(*connection, std::move(*request), options)
                      : InferOnce(*connection, *request, options));
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
