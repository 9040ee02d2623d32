// The settling of a request that was abandoned.
#include <memory>
#include <utility>

#include "pending_request.h"
#include "session.h"
#include "wire.h"

namespace tensorlease::internal {
namespace {

// If there are more Settles than may be open, each waits this long and then queues again. So those
// for a hung model do not block the rest.
constexpr Duration kCrowdedSettle = std::chrono::milliseconds(100);

struct Unsettled {
  // Its connection runs the handler that owns this.
  Session* session;
  std::uint64_t ticket;
  std::uint64_t number;
  RequestMemory memory;
};

void AskToSettle(const std::shared_ptr<const Unsettled>& request);

void OnSettleAnswer(const std::shared_ptr<const Unsettled>& request, const v1::Frame& frame) {
  Session& session = *request->session;
  if (frame.error().reason() == v1::REASON_TIMEOUT) {
    AskToSettle(request);
  } else if (frame.has_error()) {
    session.pins().Strand(request->ticket, request->memory.accesses, FromWire(frame.error()));
  } else {
    session.pins().Unpin(request->ticket, request->memory.accesses);
  }
}

void AskToSettle(const std::shared_ptr<const Unsettled>& request) {
  Connection& connection = request->session->connection();
  v1::SettleRequest message;
  message.set_session(request->session->token());
  message.set_number(request->number);
  if (connection.Count(CallKind::kSettle) >= kMostOpenSettles / 2) {
    message.set_timeout_us(Deadline::Microseconds(kCrowdedSettle));
  }
  try {
    connection.Start({"Settle", message},
                     [request](const v1::Frame& frame) { OnSettleAnswer(request, frame); },
                     {.kind = CallKind::kSettle, .delivery = Delivery::kAtLeastOnce});
  } catch (const Error& error) {
    request->session->pins().Strand(request->ticket, request->memory.accesses, error);
  }
}

}  // namespace

void UnpinOnceSettled(Session& session, std::uint64_t ticket, std::uint64_t number,
                      RequestMemory memory) {
  session.pins().Abandon(ticket, memory.accesses);
  AskToSettle(
      std::make_shared<const Unsettled>(Unsettled{&session, ticket, number, std::move(memory)}));
}

}  // namespace tensorlease::internal
