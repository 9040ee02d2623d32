#include "upstream/triton.h"

#include <functional>

#include "base/region_name.h"
#include "base/text.h"
#include "broker/api_limits.h"
#include "upstream/sequence_end.h"

namespace tensorlease::daemon {

Triton::Triton(Loop& loop, const UpstreamConfig& config, SelectOwn select_own, Canary& canary,
               Task on_change)
    : scheduler_(loop),
      select_own_(std::move(select_own)),
      canary_name_(canary.RegionName()),
      may_copy_(config.copy_fallback),
      on_change_(std::move(on_change)),
      grpc_(loop, config),
      grpc_route_(loop, grpc_),
      http_(loop, config, canary.RegionName()),
      registry_(loop, grpc_, http_, [this](const Error& cause) { monitor_.MarkDown(cause); }),
      replaced_(loop, registry_, canary),
      monitor_(loop, grpc_, registry_, config, canary, [this] { OnChange(); }),
      catalogue_(loop, grpc_),
      models_(grpc_, catalogue_),
      gpu_numbering_(loop, config, WithoutSecrets(canary_name_)) {}

void Triton::OnChange() {
  grpc_.Reconnect();
  http_.Reset(monitor_.CanaryRegistered());
  catalogue_.ForgetAll();
  gpu_numbering_.Forget();
  on_change_();
}

Upstream::Copies Triton::CopyPolicy() const {
  if (!may_copy_) {
    return Copies::kNone;
  }
  return monitor_.SharingProblem().empty() ? Copies::kIfRefused : Copies::kAll;
}

void Triton::Register(const std::string& name, const RegionAddress& address, Done<> done) {
  if (const std::string& problem = monitor_.ExtensionProblem(); !problem.empty()) {
    scheduler_.Soon(
        std::bind_front(std::move(done), Fail(v1::REASON_REGISTRATION_FAILED, "{}", problem)));
    return;
  }
  if (address.device.empty()) {
    registry_.Register(name, address, std::move(done));
    return;
  }
  gpu_numbering_.Translate(
      address, [this, name, done = std::move(done)](const RegionAddress& translated) mutable {
        registry_.Register(name, translated, std::move(done));
      });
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

void Triton::FetchModel(const std::string& name, const std::string& version,
                        Done<std::shared_ptr<const Model>> done) {
  if (Result<> available = Available()) {
    catalogue_.Fetch(name, version, std::move(done));
  } else {
    scheduler_.Soon(std::bind_front(std::move(done), Forward(available)));
  }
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

Task Triton::Submit(const Submission& submission, ReplySink sink) {
  sink.done = [this, &request = submission.request,
               done = std::move(sink.done)](TritonReply&& reply) mutable {
    if (!reply.response) {
      DoubtWhatIsKnown(request.model(), reply.response.error());
    }
    done(std::move(reply));
  };
  return Route(submission, std::move(sink));
}

bool Triton::SendsOverHttp(const Submission& submission) const {
  return (submission.dispatch.channel == 0 || submission.may_leave_channel) &&
         !submission.needs_grpc && http_.Takes(submission);
}

Task Triton::Route(const Submission& submission, ReplySink sink) {
  if (sink.part != nullptr) {
    counters_.set_stream_requests(counters_.stream_requests() + 1);
    return grpc_route_.Submit(submission, std::move(sink));
  }
  if (SendsOverHttp(submission)) {
    counters_.set_http_requests(counters_.http_requests() + 1);
    auto otherwise = [this, again = submission](Function<void(TritonReply)> done) mutable {
      again.needs_grpc = true;
      Route(again, {.done = std::move(done)});
    };
    http_.Infer(submission, std::move(sink.done), std::move(otherwise));
    // An HTTP request cannot be cancelled, since Triton ignores a closed connection.
    return nullptr;
  }
  counters_.set_grpc_requests(counters_.grpc_requests() + 1);
  Task cancel = grpc_route_.Submit(submission, std::move(sink));
  // Cancelling a plain request can crash an older Triton.
  return monitor_.VersionIsAtLeast(2, 59) ? std::move(cancel) : nullptr;
}

void Triton::EndSequence(const v1::InferRequest& ending, const Dispatch& dispatch, bool streams,
                         Done<> done) {
  if (const uint64_t bytes = SizeOfEnding(ending); bytes > kMaxUpstreamBytes) {
    scheduler_.Soon(std::bind_front(
        std::move(done),
        Fail(v1::REASON_LIMIT_EXCEEDED, "its inputs take {}, which is more than Triton takes",
             FormatBytes(bytes))));
    return;
  }
  auto kept = std::make_unique<Dispatch>(dispatch);
  const Submission submission = {.request = ending, .dispatch = *kept};
  ReplySink sink = {
      .done = [kept = std::move(kept), done = std::move(done)](const TritonReply& reply) mutable {
        done(reply.response ? Result<>() : Forward(reply.response));
      }};
  if (streams) {
    sink.part = [](const TritonReply&, Task more) { more(); };
  }
  Submit(submission, std::move(sink));
}

uint64_t Triton::SizeOfEnding(const v1::InferRequest& ending) const {
  return BytesOfZeros(ending.inputs());
}

void Triton::Retire(Task done) {
  grpc_route_.CloseIdle();
  monitor_.Retire(std::move(done));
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
  gpu_numbering_.Report(*status.mutable_upstream());
  status.mutable_counters()->MergeFrom(counters_);
}

}  // namespace tensorlease::daemon
