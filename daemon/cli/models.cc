#include <fmt/format.h>

#include "base/datatype.h"
#include "base/proto_json.h"
#include "base/text.h"
#include "broker/model.h"
#include "cli/commands.h"
#include "cli/connection.h"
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
                    FormatShape(ShapeOf(spec)), spec.optional() ? "optional" : "",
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
  ASSIGN_OR_RETURN(connection, Connection::Open(options.socket));
  if (options.model.empty()) {
    ASSIGN_OR_RETURN(list, connection.ListModels());
    fmt::print("{}", options.json ? ToJson(list) + '\n' : FormatList(list));
    return Exit::kSuccess;
  }
  ASSIGN_OR_RETURN(described, connection.DescribeModel(options.model, options.version));
  // The configuration goes in as an object, not as a string, so that jq can reach into it.
  const std::string json = fmt::format("{{\"model\":{},\"config\":{}}}\n",
                                       ToJson(described.model()), described.config_json());
  fmt::print("{}", options.json ? json : FormatModel(described.model()));
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
