#include <algorithm>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/connection.h"
#include "config/spelling.h"

namespace tensorlease::daemon {
namespace {

template <typename Request>
Request RequestFor(const Options& options) {
  Request request;
  request.set_model(ValidUtf8(options.model));
  request.set_timeout_us(options.time_limit.count());
  return request;
}

}  // namespace

Result<Exit> RunLoad(const Options& options) {
  ASSIGN_OR_RETURN(connection, Connection::Open(options.socket));
  RETURN_IF_ERROR(connection.Call(&Api::LoadModel, RequestFor<v1::LoadModelRequest>(options)));
  fmt::print("loaded {}\n", Printable(options.model));
  return Exit::kSuccess;
}

Result<Exit> RunUnload(const Options& options) {
  ASSIGN_OR_RETURN(connection, Connection::Open(options.socket));
  // Triton agrees to unload any name, so a mistyped one would pass for a success.
  ASSIGN_OR_RETURN(list, connection.ListModels(options.time_limit));
  std::vector<std::string> names;
  for (const v1::ModelEntry& model : list.models()) {
    if (names.empty() || names.back() != model.name()) {
      names.push_back(model.name());
    }
  }
  if (std::ranges::count(names, options.model) == 0) {
    return Fail(v1::REASON_MODEL_UNAVAILABLE, "Triton has no model {}. {}", Quoted(options.model),
                SuggestSpelling(options.model, names));
  }
  RETURN_IF_ERROR(connection.Call(&Api::UnloadModel, RequestFor<v1::UnloadModelRequest>(options)));
  // Triton answers before the model's requests have finished.
  fmt::print("unloading {}\n", Printable(options.model));
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
