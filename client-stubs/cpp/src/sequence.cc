#include "tensorlease/sequence.h"

#include <atomic>
#include <mutex>
#include <optional>
#include <type_traits>
#include <utility>

#include "io.h"
#include "messages.h"
#include "pending_request.h"
#include "sequence_progress.h"
#include "tensorlease/model.h"

namespace tensorlease {
namespace internal {
namespace {

v1::Sequence KeyFor(const SequenceOptions& options) {
  // This counter is not in the session, since a sequence may start in a later session.
  static std::atomic<std::uint64_t> next_handle = 1;
  v1::Sequence key;
  key.set_shared(options.shared);
  if (const auto* number = std::get_if<SequenceNumber>(&options.id)) {
    if (number->value == 0) {
      throw Refusal(Reason::kInvalidRequest, "a sequence's id must be positive");
    }
    key.set_id(number->value);
  } else if (const auto* text = std::get_if<std::string>(&options.id)) {
    // Such an id would make the resume request unparsable, so the session could never be resumed.
    if (AsUtf8(*text) != *text) {
      throw Refusal(Reason::kInvalidRequest,
                    "a sequence's id must be UTF-8, which " + Quoted(AsUtf8(*text)) + " is not");
    }
    key.set_text_id(*text);
  } else if (options.shared) {
    throw Refusal(Reason::kInvalidRequest, "a shared sequence needs an id");
  } else {
    key.set_handle(next_handle++);
  }
  if (!options.start && !options.shared) {
    throw Refusal(Reason::kInvalidRequest, "only a shared sequence can be continued");
  }
  return key;
}

}  // namespace

class SequenceState {
 public:
  SequenceState(std::shared_ptr<const ModelState> model, const SequenceOptions& options)
      : model_(std::move(model)),
        key_(KeyFor(options)),
        progress_(std::make_shared<SequenceProgress>(options)),
        route_(RouteIn(model_->keeper->session())) {}
  SequenceState(const SequenceState&) = delete;
  SequenceState& operator=(const SequenceState&) = delete;

  ~SequenceState() {
    if (key_.shared() || origin_.inherited() || route_.session->forgotten()) {
      return;
    }
    try {
      if (key_.has_handle()) {
        EndWithoutWaiting();
      } else {
        End(Deadline(kCloseWait));  // After that its id can be used again.
      }
    } catch (const Error&) {
      return;  // It is ended all the same, at the latest with its session.
    }
  }

  // `source` is an Io, or Tensors.
  template <typename Source>
  Result Run(const Source& source, const InferOptions& options) {
    return Step(source, options, /*blocking=*/true, PendingRequest::Run);
  }

  template <typename Source>
  Future Start(const Source& source, const InferOptions& options) {
    return Step(source, options, /*blocking=*/false, [this](RequestBuilder step) {
      return PendingRequest::Start(model_->keeper, std::move(step));
    });
  }

  void End(Deadline deadline) {
    origin_.Check("sequence");
    if (!progress_->Close(deadline, [this] { EndWithoutWaiting(); })) {
      throw deadline.GaveUp(/*cancelled=*/false,
                            "behind another thread's step, after which it is ended");
    }
    if (!progress_->NeedsEnd()) {
      return;
    }
    model_->keeper->InSession(deadline, [&](const std::shared_ptr<Session>& session) {
      const std::optional<Route> route = Follow(session);
      if (!route || !progress_->ClaimEnd()) {
        return;
      }
      const std::uint64_t call = SendEnd(*route, deadline);
      if (std::optional<v1::Frame> answer = progress_->AwaitEnd()) {
        ReplyOf(std::move(*answer));
      } else {
        route->session->connection().Cancel(call);
      }
    });
  }

 private:
  // A session, and the order of the sequence's calls on its connection.
  struct Route {
    std::shared_ptr<Session> session;
    std::shared_ptr<CallOrder> order;
  };

  Route RouteIn(const std::shared_ptr<Session>& session) const {
    return {.session = session, .order = session->AddSequence(model_->name, key_)};
  }

  template <typename Source, typename Launch>
  std::invoke_result_t<const Launch&, RequestBuilder> Step(const Source& source,
                                                           const InferOptions& options,
                                                           bool blocking, const Launch& launch) {
    origin_.Check("sequence");
    const Deadline deadline(options.timeout);
    SequenceProgress::Turn turn(*progress_, deadline, options.cancel);
    try {
      auto launched = model_->keeper->InSession(deadline, [&](const auto& session) {
        return launch(AsStep(MakeRequest(session, source, options, deadline), session));
      });
      if (!blocking) {
        turn.LeaveInFlight();
      }
      return launched;
    } catch (const Error& error) {
      turn.Fail(error);
      throw;
    }
  }

  RequestBuilder MakeRequest(const std::shared_ptr<Session>& session, const Tensors& inputs,
                             const InferOptions& options, Deadline deadline) const {
    return PackRequest(session, *model_, inputs, options, deadline);
  }

  RequestBuilder MakeRequest(const std::shared_ptr<Session>& /*session*/, const Io& io,
                             const InferOptions& options, Deadline deadline) const {
    const ModelState& leased_for = *StateOf(io)->plan().model;
    if (leased_for.keeper != model_->keeper || leased_for.name != model_->name ||
        leased_for.version != model_->version) {
      throw Refusal(Reason::kInvalidRequest, "a step of this sequence needs a lease for " +
                                                 Quoted(model_->name) + " from the same client");
    }
    return StateOf(io)->MakeRequest(options, deadline);
  }

  RequestBuilder AsStep(RequestBuilder request, const std::shared_ptr<Session>& session) {
    std::optional<Route> route = Follow(session);
    if (!route) {
      throw Refusal(Reason::kSequenceLost,
                    "the daemon was stopped and started, which ended this sequence. Open another.");
    }
    *request.message.mutable_sequence() = key_;
    request.order = std::move(route->order);
    progress_->AddStep(request);
    return request;
  }

  // Moves on to the client's session. None if the sequence ended with an earlier one.
  std::optional<Route> Follow(const std::shared_ptr<Session>& session) {
    const std::scoped_lock lock(route_mutex_);
    if (route_.session != session && route_.session->forgotten()) {
      if (!key_.shared() && progress_->HasBegun()) {
        return std::nullopt;
      }
      route_ = RouteIn(session);
      progress_->ForgetNumbers();
    }
    return route_;
  }

  // Its answer goes to `progress_`. The daemon ends the sequence even if the call is cancelled.
  std::uint64_t SendEnd(const Route& route, Deadline deadline) {
    v1::EndSequenceRequest request;
    request.set_session(route.session->token());
    request.set_model(model_->name);
    *request.mutable_sequence() = key_;
    if (!deadline.never()) {
      request.set_timeout_us(Deadline::Microseconds(deadline.remaining()) + 1);
    }
    const auto on_answer = [progress = progress_](const v1::Frame& frame) {
      progress->NoteEndAnswered(frame);
    };
    try {
      return route.session->connection().Start({"EndSequence", request, deadline}, on_answer,
                                               {.kind = CallKind::kEndSequence,
                                                .delivery = Delivery::kEvenIfGivenUp,
                                                .order = route.order});
    } catch (const Error& error) {
      on_answer(RefusedFrame(error));
      return 0;
    }
  }

  // Cancel the call, so that it does not stay open while the daemon waits for earlier steps.
  void EndWithoutWaiting() {
    if (progress_->ClaimEnd()) {
      const std::scoped_lock lock(route_mutex_);
      route_.session->connection().Cancel(SendEnd(route_, Deadline()));
    }
  }

  const std::shared_ptr<const ModelState> model_;
  const Origin origin_;
  const v1::Sequence key_;
  const std::shared_ptr<SequenceProgress> progress_;
  std::mutex route_mutex_;
  Route route_;
};

}  // namespace internal

Sequence Model::OpenSequence(const SequenceOptions& options) const {
  return Sequence(std::make_shared<internal::SequenceState>(StateOf(*this), options));
}

Result Sequence::Infer(const Tensors& inputs, const InferOptions& options) const {
  return StateOf(*this)->Run(inputs, options);
}

Result Sequence::Infer(const Io& io, const InferOptions& options) const {
  return StateOf(*this)->Run(io, options);
}

Future Sequence::InferAsync(const Tensors& inputs, const InferOptions& options) const {
  return StateOf(*this)->Start(inputs, options);
}

Future Sequence::InferAsync(const Io& io, const InferOptions& options) const {
  return StateOf(*this)->Start(io, options);
}

void Sequence::End(Duration timeout) const {
  StateOf(*this)->End(internal::Deadline(timeout));
}

}  // namespace tensorlease
