#include "upstream/triton.h"

#include "base/text.h"
#include "broker/api_limits.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {

Triton::Triton(Loop& loop, UpstreamConfig config, SelectOwn select_own, Canary& canary,
               Task on_change)
    : loop(loop),
      config(std::move(config)),
      canary(canary),
      select_own(std::move(select_own)),
      on_change_(std::move(on_change)) {}

Task Triton::Submit(const Submission& submission, ReplySink sink) {
  sink.done = [this, &request = submission.request,
               done = std::move(sink.done)](TritonReply&& reply) mutable {
    if (!reply.response) {
      DoubtWhatIsKnown(request.model(), reply.response.error());
    }
    done(std::move(reply));
  };
  if (sink.part != nullptr || !http_route.Takes(submission)) {
    return grpc_route.Submit(submission, std::move(sink));
  }
  http_route.Submit(submission, std::move(sink.done));
  // An HTTP request cannot be cancelled, since Triton ignores a closed connection.
  return nullptr;
}

void Triton::DoubtWhatIsKnown(const std::string& model, const Error& error) {
  switch (error.reason()) {
    case v1::REASON_UPSTREAM_UNAVAILABLE:
    case v1::REASON_REGISTRATION_FAILED:
      monitor.ProbeSoon();
      break;
    case v1::REASON_MODEL_UNAVAILABLE:
    case v1::REASON_MODEL_DECOUPLED:
    case v1::REASON_TENSOR_UNKNOWN:
    case v1::REASON_TENSOR_MISMATCH:
    case v1::REASON_OUTPUT_TOO_SMALL:
    case v1::REASON_UPSTREAM_REJECTED:
      catalogue.Forget(model);
      break;
    default:
      break;
  }
}

void Triton::OnChange() {
  grpc.Reconnect();
  http_route.Reset(monitor.CanaryRegistered());
  catalogue.ForgetAll();
  gpu_numbering.Forget();
  on_change_();
}

Upstream::Copies Triton::CopyPolicy() const {
  if (!config.copy_fallback) {
    return Copies::kNone;
  }
  return monitor.CanaryRefused() ? Copies::kAll : Copies::kIfRefused;
}

void Triton::EndSequence(const v1::InferRequest& ending, const Dispatch& dispatch, bool streams,
                         Done<> done) {
  if (const uint64_t bytes = SizeOfEnding(ending); bytes > kMaxUpstreamBytes) {
    const Failure too_large =
        Fail(v1::REASON_LIMIT_EXCEEDED, "its inputs take {}, which is more than Triton takes",
             FormatBytes(bytes));
    loop.Soon(std::bind_front(std::move(done), too_large));
    return;
  }
  const auto kept = std::make_shared<Dispatch>(dispatch);
  ReplySink sink = {.done = [kept, done = std::move(done)](const TritonReply& reply) mutable {
    done(WithoutValue(reply.response));
  }};
  if (streams) {
    sink.part = [](const TritonReply&, Task more) { more(); };
  }
  Submit({.request = ending, .dispatch = *kept}, std::move(sink));
}

uint64_t Triton::SizeOfEnding(const v1::InferRequest& ending) const {
  return BytesOfZeros(ending.inputs());
}

void Triton::Retire(Task done) {
  grpc_route.CloseIdle();
  monitor.Retire(std::move(done));
}

void Triton::Close() {
  grpc.Close();
  http_route.Close();
  monitor.MarkDown("the daemon is stopping");
  catalogue.ForgetAll();
}

void Triton::Report(v1::GetStatusResponse& status) const {
  monitor.Report(*status.mutable_upstream());
  http_route.Report(*status.mutable_upstream());
  gpu_numbering.Report(*status.mutable_upstream());
  status.mutable_counters()->MergeFrom(counters);
}

}  // namespace tensorlease::daemon
