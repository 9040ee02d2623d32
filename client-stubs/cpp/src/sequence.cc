#include "tensorlease/sequence.h"

#include <atomic>
#include <mutex>
#include <type_traits>
#include <utility>

#include "flight.h"
#include "io.h"
#include "messages.h"
#include "tensorlease/model.h"

namespace tensorlease {
namespace internal {
namespace {

// How long a dropped sequence waits for its end, after which its id can be used again.
constexpr Duration kEndLimit = std::chrono::seconds(5);

v1::Sequence KeyFor(const SequenceOptions& options) {
  // Not the session's to count, since a sequence may begin in a later one.
  static std::atomic<std::uint64_t> next_handle = 1;
  v1::Sequence key;
  key.set_shared(options.shared);
  if (const auto* number = std::get_if<std::int64_t>(&options.id)) {
    if (*number <= 0) {
      throw Refusal(Reason::kInvalidRequest,
                    "a sequence's id must be positive, not " + std::to_string(*number));
    }
    key.set_id(*number);
  } else if (const auto* text = std::get_if<std::string>(&options.id)) {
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
      : model_(std::move(model)), key_(KeyFor(options)), session_(model_->connection->session()) {
    progress_->started = !options.start;
  }
  SequenceState(const SequenceState&) = delete;
  SequenceState& operator=(const SequenceState&) = delete;

  ~SequenceState() {
    if (key_.shared() || origin_.inherited() || session_->forgotten() || !MayBeOpen()) {
      return;
    }
    try {
      if (key_.has_handle()) {
        session_->lane().Start(
            {"EndSequence", EndRequest(Deadline())}, [](const v1::Frame&) {},
            Delivery::kAtLeastOnce);
      } else {
        End(Deadline(kEndLimit));
      }
    } catch (const Error&) {
      return;  // It is ended all the same, at the latest with its session.
    }
  }

  // `source` is an Io, or Tensors.
  template <typename Source>
  Result Run(const Source& source, const InferOptions& options) {
    return Step(source, options, /*pipelined=*/false, Flight::Run);
  }

  template <typename Source>
  Future Start(const Source& source, const InferOptions& options) {
    return Step(source, options, /*pipelined=*/true,
                [this](Draft step) { return Flight::Start(model_->connection, std::move(step)); });
  }

  void End(Deadline deadline) {
    origin_.Check("sequence");
    const std::scoped_lock lock(order_);
    // Once it is over, its id may be another's.
    const bool needed = MayBeOpen() || (key_.shared() && !progress_->ended);
    progress_->ended = true;
    if (!needed) {
      return;
    }
    model_->connection->InSession(deadline, [&](const std::shared_ptr<Session>& session) {
      if (Follow(session)) {
        session->Call<v1::EndSequenceResponse>("EndSequence", EndRequest(deadline));
      }
    });
  }

 private:
  // Set as a step is sent, and taken back if it turns out not to have run.
  struct Progress {
    std::atomic<bool> started = false;
    std::atomic<bool> ended = false;
    std::atomic<int> in_flight = 0;
  };

  template <typename Source, typename Launch>
  std::invoke_result_t<const Launch&, Draft> Step(const Source& source, const InferOptions& options,
                                                  bool pipelined, const Launch& launch) {
    origin_.Check("sequence");
    const Deadline deadline(options.timeout);
    return model_->connection->InSession(deadline, [&](const std::shared_ptr<Session>& session) {
      Draft draft = MakeDraft(session, source, options, deadline);
      const std::scoped_lock lock(order_);
      if (!Follow(session)) {
        throw Refusal(
            Reason::kSequenceLost,
            "the daemon was stopped and started, which ended this sequence. Open another.");
      }
      return launch(AsStep(std::move(draft), pipelined));
    });
  }

  Draft MakeDraft(const std::shared_ptr<Session>& session, const Tensors& inputs,
                  const InferOptions& options, Deadline deadline) const {
    return Stage(session, *model_, inputs, options, deadline);
  }

  Draft MakeDraft(const std::shared_ptr<Session>& /*session*/, const Io& io,
                  const InferOptions& options, Deadline /*deadline*/) const {
    const ModelState& leased_for = *StateOf(io)->blueprint().model;
    if (leased_for.connection != model_->connection || leased_for.name != model_->name ||
        leased_for.version != model_->version) {
      throw Refusal(Reason::kInvalidRequest, "a step of this sequence needs a lease for " +
                                                 Quoted(model_->name) + " from the same client");
    }
    return StateOf(io)->MakeDraft(options);
  }

  // Moves on to the client's session. False if the sequence ended with an earlier one.
  bool Follow(const std::shared_ptr<Session>& session) {
    if (session_->forgotten() && (key_.shared() || !progress_->started)) {
      session_ = session;
    }
    return session_ == session || !session_->forgotten();
  }

  bool MayBeOpen() const {
    return progress_->in_flight > 0 || (progress_->started && !progress_->ended);
  }

  v1::EndSequenceRequest EndRequest(Deadline deadline) const {
    v1::EndSequenceRequest request;
    request.set_session(session_->token());
    request.set_model(model_->name);
    *request.mutable_sequence() = key_;
    if (!deadline.never()) {
      request.set_timeout_us(Deadline::Microseconds(deadline.remaining()) + 1);
    }
    return request;
  }

  Draft AsStep(Draft draft, bool pipelined) {
    if (progress_->ended) {
      throw Refusal(Reason::kSequenceNotStarted, "this sequence has ended. Open another.");
    }
    const bool first = !progress_->started.exchange(true);
    const bool last = draft.message.sequence_end();
    progress_->ended = last;
    *draft.message.mutable_sequence() = key_;
    draft.message.set_sequence_start(first);
    draft.in_order = progress_->in_flight++ > 0;
    // A step that was sent again would come after those that followed it.
    draft.may_resend &= !pipelined;
    draft.on_finish = [progress = progress_, first, last](const std::optional<Error>& error) {
      if (error && error->outcome() == Outcome::kNotRun) {
        if (first) {
          progress->started = false;
        }
        if (last) {
          progress->ended = false;
        }
      }
      --progress->in_flight;
    };
    return draft;
  }

  const std::shared_ptr<const ModelState> model_;
  const Origin origin_;
  const v1::Sequence key_;
  const std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();
  // Held while a step is sent, so that steps reach the daemon in the order of their flags.
  std::mutex order_;
  // Guarded by `order_`.
  std::shared_ptr<Session> session_;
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
