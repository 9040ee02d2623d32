#include <fmt/format.h>

#include "base/datatype.h"
#include "base/proto_json.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/connection.h"
#include "cli/elements.h"
#include "cli/terminal.h"

namespace tensorlease::daemon {
namespace {

std::string FormatList(const v1::ListModelsResponse& list) {
  std::vector<Cells> rows = {{"MODEL", "VERSION", "STATE"}};
  for (const v1::ModelEntry& model : list.models()) {
    rows.push_back({model.name(), model.version().empty() ? "-" : model.version(),
                    model.state().empty() ? "NOT LOADED" : model.state(), model.reason()});
  }
  return FormatTable(rows);
}

std::string FormatTensors(const std::string& heading,
                          const google::protobuf::RepeatedPtrField<v1::TensorSpec>& specs) {
  std::vector<Cells> rows = {{heading, "TYPE", "SHAPE"}};
  for (const v1::TensorSpec& spec : specs) {
    rows.push_back({spec.name(), std::string(DataTypeName(spec.datatype())),
                    FormatShape(Dimensions(spec)), spec.optional() ? "optional" : "",
                    spec.is_shape_tensor() ? "shape tensor" : ""});
  }
  return FormatTable(rows);
}

std::string FormatModel(const v1::ModelInfo& model) {
  std::vector<Cells> facts = {{"model", model.name()},
                              {"versions", fmt::format("{}", fmt::join(model.versions(), ", "))},
                              {"platform", model.platform()}};
  if (model.max_batch_size() > 0) {
    facts.push_back(
        {"batch", fmt::format("up to {}, as the first dimension", model.max_batch_size())});
  }
  if (model.decoupled()) {
    facts.push_back({"decoupled", "answers a request any number of times"});
  }
  if (model.stateful()) {
    facts.push_back({"stateful", "takes the steps of sequences"});
  }
  return fmt::format("{}\n{}\n{}", FormatTable(facts), FormatTensors("INPUT", model.inputs()),
                     FormatTensors("OUTPUT", model.outputs()));
}

}  // namespace

Result<Exit> RunModels(const Options& options) {
  auto connection = Connection::Open(options.socket);
  RETURN_IF_ERROR(connection);
  if (options.model.empty()) {
    const auto list = connection->ListModels();
    RETURN_IF_ERROR(list);
    fmt::print("{}", options.json ? ToJson(*list) + '\n' : FormatList(*list));
    return Exit::kSuccess;
  }
  const auto described = connection->DescribeModel(options.model, options.version);
  RETURN_IF_ERROR(described);
  if (options.json) {
    // The configuration goes in as an object, not as a string, so that jq can reach into it.
    fmt::print("{{\"model\":{},\"config\":{}}}\n", ToJson(described->model()),
               described->config_json());
  } else {
    fmt::print("{}", FormatModel(described->model()));
  }
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
