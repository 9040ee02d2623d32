#include <fmt/format.h>

#include "base/datatype.h"
#include "base/proto_json.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/connection.h"
#include "cli/elements.h"
#include "cli/table.h"

namespace tensorlease::daemon {
namespace {

std::string FormatList(const v1::ListModelsResponse& list) {
  Table table;
  table.AddRow({"MODEL", "VERSION", "STATE"});
  for (const v1::ModelEntry& model : list.models()) {
    table.AddRow({model.name(), model.version().empty() ? "-" : model.version(),
                  model.state().empty() ? "NOT LOADED" : model.state(), model.reason()});
  }
  return table.Format();
}

std::string FormatTensors(const std::string& heading,
                          const google::protobuf::RepeatedPtrField<v1::TensorSpec>& specs) {
  Table table;
  table.AddRow({heading, "TYPE", "SHAPE"});
  for (const v1::TensorSpec& spec : specs) {
    std::vector<std::string> row = {spec.name(), std::string(DataTypeName(spec.datatype())),
                                    FormatShape(Dimensions(spec))};
    if (spec.optional()) {
      row.emplace_back("optional");
    }
    if (spec.is_shape_tensor()) {
      row.emplace_back("shape tensor");
    }
    table.AddRow(std::move(row));
  }
  return table.Format();
}

std::string FormatModel(const v1::ModelInfo& model) {
  Table facts;
  facts.AddRow({"model", model.name()});
  facts.AddRow({"versions", fmt::format("{}", fmt::join(model.versions(), ", "))});
  facts.AddRow({"platform", model.platform()});
  if (model.max_batch_size() > 0) {
    facts.AddRow(
        {"batch", fmt::format("up to {}, as the first dimension", model.max_batch_size())});
  }
  if (model.decoupled()) {
    facts.AddRow({"decoupled", "answers a request any number of times"});
  }
  if (model.stateful()) {
    facts.AddRow({"stateful", "takes the steps of sequences"});
  }
  return fmt::format("{}\n{}\n{}", facts.Format(), FormatTensors("INPUT", model.inputs()),
                     FormatTensors("OUTPUT", model.outputs()));
}

Result<std::string> List(Connection& connection, const ModelsOptions& options) {
  auto list = connection.ListModels();
  RETURN_IF_ERROR(list);
  return options.json ? ToJson(*list) + '\n' : FormatList(*list);
}

Result<std::string> Describe(Connection& connection, const ModelsOptions& options) {
  auto described = connection.DescribeModel(*options.model, options.version, kCallTimeout);
  RETURN_IF_ERROR(described);
  if (!options.json) {
    return FormatModel(described->model());
  }
  // The configuration goes in as an object, not as a string, so that jq can reach into it.
  return fmt::format("{{\"model\":{},\"config\":{}}}\n", ToJson(described->model()),
                     described->config_json());
}

}  // namespace

Result<Exit> RunModels(const ModelsOptions& options) {
  auto connection = Connection::Open(options.socket);
  RETURN_IF_ERROR(connection);
  auto text = options.model ? Describe(*connection, options) : List(*connection, options);
  RETURN_IF_ERROR(text);
  fmt::print("{}", *text);
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
