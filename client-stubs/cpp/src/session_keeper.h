#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "deadline.h"
#include "session.h"
#include "tensorlease/client.h"

namespace tensorlease::internal {

// The state that the caller's handles share. It provides a session for the calling process.
class SessionKeeper {
 public:
  explicit SessionKeeper(ConnectOptions options);
  SessionKeeper(const SessionKeeper&) = delete;
  SessionKeeper& operator=(const SessionKeeper&) = delete;
  ~SessionKeeper() { Close(); }

  // Opens another in a forked child, or if the daemon has forgotten the last. Throws after Close.
  std::shared_ptr<Session> session(Deadline deadline = {});

  // Runs `work` in the session. If it did not run because the session ended, retries in the next.
  template <typename Work>
  auto InSession(Deadline deadline, const Work& work) {
    while (true) {
      const std::shared_ptr<Session> used = session(deadline);
      try {
        return work(used);
      } catch (const Error& error) {
        if (!used->forgotten() || error.reason() != Reason::kLeaseLost ||
            error.outcome() != Outcome::kNotRun) {
          throw;
        }
      }
    }
  }

  template <typename Response, typename Message>
  Response Call(std::string_view method, Message request, Deadline deadline) {
    return InSession(deadline, [&](const std::shared_ptr<Session>& used) {
      return used->Call<Response>(method, request, deadline);
    });
  }

  void Close();

 private:
  std::shared_ptr<Session> Current();
  void Replace(const std::shared_ptr<Session>& old, std::shared_ptr<Session> fresh);

  const ConnectOptions options_;
  // Guarded by ForkMutex. Null once closed.
  std::shared_ptr<Session> session_;
};

// The bytes that a model's outputs have needed recently.
using RoomEstimate = std::shared_ptr<std::atomic<std::uint64_t>>;

// A Model holds nothing of a session, so it works in a forked child too.
struct ModelState {
  std::shared_ptr<SessionKeeper> keeper;
  std::string name;
  std::string version;
  RoomEstimate room = std::make_shared<RoomEstimate::element_type>(0);
  // For the outputs that its leases have no slices for.
  RoomEstimate room_beside_lease = std::make_shared<RoomEstimate::element_type>(0);
};

}  // namespace tensorlease::internal
