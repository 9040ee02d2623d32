// The model calls that touch no shared memory, and so bypass the broker.
#pragma once

#include <string>

#include "upstream/catalogue.h"
#include "upstream/grpc/client.h"

namespace tensorlease::daemon {

class ModelControl {
 public:
  using TraceSettings = google::protobuf::Map<std::string, v1::TraceSetting>;

  ModelControl(GrpcClient& client, Catalogue& catalogue) : client_(client), catalogue_(catalogue) {}

  // Fails with the reason why the model is not ready. With no model, checks Triton itself.
  void CheckReady(const std::string& model, const std::string& version, Duration deadline,
                  Done<> done);

  void List(Done<v1::ListModelsResponse> done);
  void Statistics(const v1::GetModelStatisticsRequest& request, Done<std::string> done);
  void Load(const v1::LoadModelRequest& request, Done<> done);
  void Unload(const v1::UnloadModelRequest& request, Done<> done);

  // With no changes, only reads.
  void Trace(const std::string& model, const TraceSettings& changes, Done<TraceSettings> done);

 private:
  template <typename Response, typename T, typename Convert>
  void Call(const char* method, const GrpcClient::Message& request, Convert convert, Done<T> done);

  GrpcClient& client_;
  Catalogue& catalogue_;
};

}  // namespace tensorlease::daemon
