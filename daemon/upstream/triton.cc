#include "upstream/triton.h"

#include <functional>

#include "base/region_name.h"
#include "upstream/grpc_inference.h"
#include "upstream/relay.h"

namespace tensorlease::daemon {
namespace {

// A relayed request must get the answer that gRPC would give. HTTP has no room for what we do not
// understand, and gives several of the codes that a Python model can choose the same status.
bool NeedsGrpc(const Submission& submission) {
  return submission.relay != nullptr && (!submission.relay->is_plain || !submission.conforms ||
                                         submission.to_python || submission.to_ensemble);
}

}  // namespace

Triton::Triton(Loop& loop, const UpstreamConfig& config, SelectOwn select_own, Canary& canary,
               Task on_change)
    : scheduler_(loop),
      select_own_(std::move(select_own)),
      canary_name_(canary.RegionName()),
      may_copy_(config.copy_fallback),
      on_change_(std::move(on_change)),
      grpc_(loop, config),
      http_(loop, config, canary.RegionName()),
      registry_(loop, grpc_, http_, [this](const Error& cause) { monitor_.MarkDown(cause); }),
      replaced_(loop, registry_, canary),
      monitor_(loop, grpc_, registry_, config, canary, [this] { OnChange(); }),
      catalogue_(loop, grpc_),
      models_(grpc_, catalogue_) {}

void Triton::OnChange() {
  grpc_.Reconnect();
  http_.Reset(monitor_.CanaryRegistered());
  catalogue_.ForgetAll();
  on_change_();
}

Upstream::Copies Triton::CopyPolicy() const {
  if (!may_copy_) {
    return Copies::kNone;
  }
  return monitor_.SharingProblem().empty() ? Copies::kIfRefused : Copies::kAll;
}

void Triton::Register(const std::string& name, const RegionAddress& address, Done<> done) {
  registry_.Register(name, address, std::move(done));
}

void Triton::Unregister(const std::string& name, v1::MemoryKind kind, Done<> done) {
  registry_.Unregister(name, kind, std::move(done));
}

void Triton::ConfirmFence(TimePoint sent, Task confirmed) {
  replaced_.WhenAccountedFor(sent, std::move(confirmed));
}

void Triton::ListRegions(Done<RegionList> done) {
  auto on_listed = [this, done = std::move(done)](Result<RegionList> regions) mutable {
    if (regions) {
      regions->erase(canary_name_);
    }
    done(std::move(regions).map(select_own_));
  };
  registry_.List(std::string(kNameStart), std::move(on_listed));
}

std::shared_ptr<const Model> Triton::KnownModel(const std::string& name,
                                                const std::string& version) {
  return catalogue_.Find(name, version);
}

void Triton::FetchModel(const std::string& name, const std::string& version,
                        Done<std::shared_ptr<const Model>> done) {
  if (Result<> available = Available()) {
    catalogue_.Fetch(name, version, std::move(done));
  } else {
    scheduler_.Soon(std::bind_front(std::move(done), Forward(available)));
  }
}

template <typename T>
Done<T> Triton::LearningFromErrors(const Submission& submission, Done<T> done) {
  return [this, &request = submission.request, done = std::move(done)](Result<T>&& result) mutable {
    if (!result) {
      DoubtWhatIsKnown(request.model(), result.error());
    }
    done(std::move(result));
  };
}

void Triton::DoubtWhatIsKnown(const std::string& model, const Error& error) {
  switch (error.reason()) {
    case v1::REASON_UPSTREAM_UNAVAILABLE:
    case v1::REASON_REGISTRATION_FAILED:
      monitor_.ProbeSoon();
      break;
    case v1::REASON_MODEL_UNAVAILABLE:
    case v1::REASON_MODEL_DECOUPLED:
    case v1::REASON_TENSOR_UNKNOWN:
    case v1::REASON_TENSOR_MISMATCH:
    case v1::REASON_OUTPUT_TOO_SMALL:
    case v1::REASON_UPSTREAM_REJECTED:
      catalogue_.Forget(model);
      break;
    default:
      break;
  }
}

Task Triton::Infer(const Submission& submission, Done<v1::InferResponse> done) {
  done = LearningFromErrors(submission, std::move(done));
  if (submission.relay != nullptr) {
    submission.relay->reply.reset();
    submission.relay->code = 0;
  }
  if (NeedsGrpc(submission) || !http_.Takes(submission)) {
    return InferOverGrpc(submission, std::move(done));
  }
  counters_.set_http_requests(counters_.http_requests() + 1);
  http_.Infer(submission, std::move(done), [this, submission](Done<v1::InferResponse> unsent) {
    InferOverGrpc(submission, std::move(unsent));
  });
  // Closing the connection would cancel nothing.
  return nullptr;
}

Task Triton::InferOverGrpc(const Submission& submission, Done<v1::InferResponse> done) {
  counters_.set_grpc_requests(counters_.grpc_requests() + 1);
  Task cancel = daemon::InferOverGrpc(scheduler_, grpc_, submission, std::move(done));
  // Cancelling a unary call can crash an older Triton.
  return monitor_.VersionIsAtLeast(2, 59) ? std::move(cancel) : nullptr;
}

Task Triton::Stream(const Submission& submission, ResponseSink sink, Done<> done) {
  counters_.set_stream_requests(counters_.stream_requests() + 1);
  if (submission.relay != nullptr && submission.relay->on_stream) {
    submission.relay->on_stream();
  }
  return StreamOverGrpc(scheduler_, grpc_, submission, std::move(sink),
                        LearningFromErrors(submission, std::move(done)));
}

void Triton::Close() {
  replaced_.Close();
  grpc_.Close();
  http_.Close();
  monitor_.MarkDown(ClassifyControl({UpstreamFault::Kind::kBroken, "the daemon is stopping"}));
  catalogue_.ForgetAll();
}

void Triton::Report(v1::GetStatusResponse& status) const {
  monitor_.Report(*status.mutable_upstream());
  http_.Report(*status.mutable_upstream());
  status.mutable_counters()->MergeFrom(counters_);
}

}  // namespace tensorlease::daemon
