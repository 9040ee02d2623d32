#include "tensorlease/sequence.h"

#include <atomic>
#include <mutex>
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

v1::Sequence KeyFor(const SequenceOptions& options, Session& session) {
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
    key.set_handle(session.NextNumber());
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
        session_(model_->connection->session()),
        key_(KeyFor(options, *session_)) {
    progress_->started = !options.start;
  }
  SequenceState(const SequenceState&) = delete;
  SequenceState& operator=(const SequenceState&) = delete;

  ~SequenceState() {
    if (key_.shared() || session_->origin().inherited() || !MayBeOpen()) {
      return;
    }
    try {
      if (key_.has_handle()) {
        session_->lane().Start("EndSequence", EndRequest(Deadline()), [](const v1::Frame&) {});
      } else {
        End(Deadline(kEndLimit));
      }
    } catch (const Error&) {
      return;  // It is ended all the same, at the latest with its session.
    }
  }

  Draft MakeDraft(const Tensors& inputs, const InferOptions& options) const {
    session_->origin().Check("sequence");
    return Stage(session_, *model_, inputs, options);
  }

  Draft MakeDraft(const Io& io, const InferOptions& options) const {
    session_->origin().Check("sequence");
    const Blueprint& blueprint = StateOf(io)->blueprint();
    if (blueprint.session != session_ || blueprint.model->name != model_->name ||
        blueprint.model->version != model_->version) {
      throw Refusal(Reason::kInvalidRequest, "a step of this sequence needs a lease for " +
                                                 Quoted(model_->name) + " from the same client");
    }
    return StateOf(io)->MakeDraft(options);
  }

  Result Run(Draft draft) {
    const std::scoped_lock lock(order_);
    return Flight::Run(AsStep(std::move(draft), /*pipelined=*/false));
  }

  Future Start(Draft draft) {
    const std::scoped_lock lock(order_);
    return Flight::Start(model_->connection, AsStep(std::move(draft), /*pipelined=*/true));
  }

  void End(Deadline deadline) {
    session_->origin().Check("sequence");
    const std::scoped_lock lock(order_);
    // Once it is over, its id may be another's.
    const bool needed = MayBeOpen() || (key_.shared() && !progress_->ended);
    progress_->ended = true;
    if (needed) {
      session_->Call<v1::EndSequenceResponse>("EndSequence", EndRequest(deadline));
    }
  }

 private:
  // Set as a step is sent, and taken back if it turns out not to have run.
  struct Progress {
    std::atomic<bool> started = false;
    std::atomic<bool> ended = false;
    std::atomic<int> in_flight = 0;
  };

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
  const std::shared_ptr<Session> session_;
  const v1::Sequence key_;
  const std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();
  // Held while a step is sent, so that steps reach the daemon in the order of their flags.
  std::mutex order_;
};

}  // namespace internal

Sequence Model::OpenSequence(const SequenceOptions& options) const {
  return Sequence(std::make_shared<internal::SequenceState>(StateOf(*this), options));
}

Result Sequence::Infer(const Tensors& inputs, const InferOptions& options) const {
  return StateOf(*this)->Run(StateOf(*this)->MakeDraft(inputs, options));
}

Result Sequence::Infer(const Io& io, const InferOptions& options) const {
  return StateOf(*this)->Run(StateOf(*this)->MakeDraft(io, options));
}

Future Sequence::InferAsync(const Tensors& inputs, const InferOptions& options) const {
  return StateOf(*this)->Start(StateOf(*this)->MakeDraft(inputs, options));
}

Future Sequence::InferAsync(const Io& io, const InferOptions& options) const {
  return StateOf(*this)->Start(StateOf(*this)->MakeDraft(io, options));
}

void Sequence::End(Duration timeout) const {
  StateOf(*this)->End(internal::Deadline(timeout));
}

}  // namespace tensorlease
