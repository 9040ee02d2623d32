// A session represents one client. Its leases and requests keep it alive, so it shows in the status
// until the last of them is gone.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/result.h"
#include "base/scheduler.h"
#include "broker/ids.h"
#include "broker/journal.h"
#include "broker/quota/quotas.h"
#include "broker/traffic.h"

namespace tensorlease::daemon {

class Request;
class Region;

// Receives a session's events. It must not call the broker from within these calls.
class SessionObserver {
 public:
  virtual ~SessionObserver() = default;
  virtual void Notify(const v1::OpenSessionResponse& /*event*/) {}
  virtual void Ended(const Error& /*cause*/) {}
};

// A session's requests that have not settled, and the numbers that Settle has barred.
class OpenRequests {
 public:
  // Those that have no number come first, under 0, in order of arrival.
  using ByNumber = std::multimap<uint64_t, Request*>;

  Result<ByNumber::iterator> Add(Request* request, uint64_t number) {
    if (number != 0 && (number <= barred_up_to_ || barred_.contains(number))) {
      return Fail(v1::REASON_REQUEST_BARRED, "request {} came after Settle was called for it",
                  number);
    }
    if (number != 0 && by_number_.contains(number)) {
      return Fail(v1::REASON_INVALID_REQUEST, "another request with the number {} has not settled",
                  number);
    }
    return by_number_.emplace(number, request);
  }

  void Remove(ByNumber::iterator place) { by_number_.erase(place); }
  const ByNumber& All() const { return by_number_; }

  // Returns the request with this number. If there is none, refuses that number from now on.
  Request* Bar(uint64_t number) {
    constexpr size_t kMostKept = 4096;
    if (const auto request = by_number_.find(number); request != by_number_.end()) {
      return request->second;
    }
    if (number > barred_up_to_) {
      barred_.insert(number);
    }
    if (barred_.size() > kMostKept) {
      barred_up_to_ = barred_.extract(barred_.begin()).value();
    }
    return nullptr;
  }

 private:
  ByNumber by_number_;
  std::set<uint64_t> barred_;
  // Clients count upwards, so when `barred_` is full, bar every number up to its oldest instead.
  uint64_t barred_up_to_ = 0;
};

enum class ClientExit : uint8_t {
  // The kernel has reported it, so the process maps nothing any more.
  kSeen,
  // The process cannot be watched, and its connection has gone. It may still be running.
  kPresumed,
};

// How a client went, where that is why its session ends.
enum class Departure : uint8_t { kUnknown, kClosed, kExited };

Error LeaseLost(LeaseId id, const std::string& cause);

struct ClientIdentity {
  Caller caller;
  std::string name;
  // Secret and unique.
  std::string token;
  // Its process's systemd unit, if known.
  std::string unit;
  // Identifies the process of a session in Triton's API. Empty for other sessions.
  std::string process_key;
  // Saved, for the next daemon to recognise the process by.
  std::string process_mark;
};

struct Session : ClientIdentity {
  Result<std::shared_ptr<Region>> FindLease(uint64_t lease_id) const;

  // "session 3 ('cam-dock', pid 4121)".
  std::string Describe() const;
  uint64_t HeldBytes() const {
    return usage.Used(Resource::kMemory) + usage.Used(Resource::kGpuMemory);
  }
  v1::SessionStatus Status(TimePoint now) const;
  void ReportLost(LeaseId lease, const Error& error) const;
  void Save(Journal& journal) const;

  SessionId id;
  // The session's destructor destroys this, which stops the watch on the client.
  std::unique_ptr<SessionObserver> observer = std::make_unique<SessionObserver>();
  TimePoint opened;
  TimePoint last_call;
  uint64_t calls = 0;
  // Once it has ended, the error that its calls get.
  std::optional<Error> ended;
  std::optional<ClientExit> exit;
  // It was the last daemon's, and its client has yet to come back.
  bool awaiting_resume = false;
  TimePoint next_trim;
  // The session gets no new staging memory before this time.
  TimePoint next_staging;

  // Those that the client has not released.
  std::map<LeaseId, std::shared_ptr<Region>> leases;
  // Those that are gone though the client has not released them, and why.
  std::map<LeaseId, Error> lost_leases;
  // The client's names for its borrowed leases.
  std::map<std::string, saved::Alias> aliases;
  // This includes draining regions.
  Usage usage;
  // The part of `usage` that comes back with no help from the client: staging memory, and released
  // regions that no request uses.
  Usage reclaimable;
  // For the session itself.
  Charges charges;

  OpenRequests requests;
  Traffic traffic;
};

// Finds sessions, ended or not, for as long as they live.
class SessionIndex : Immovable {
 public:
  ~SessionIndex() { Expect(by_id_.empty(), "no session outlives the broker"); }

  std::shared_ptr<Session> Add(SessionId id, const ClientIdentity& client);

  // Null if there is none.
  std::shared_ptr<Session> Find(SessionId id) const { return FindIn(by_id_, id); }
  std::shared_ptr<Session> Find(const std::string& token) const { return FindIn(by_token_, token); }

  std::vector<std::shared_ptr<Session>> All() const;
  size_t Count() const { return by_id_.size(); }

 private:
  static std::shared_ptr<Session> FindIn(const auto& map, const auto& key) {
    const auto found = map.find(key);
    return found == map.end() ? nullptr : found->second.lock();
  }

  std::map<SessionId, std::weak_ptr<Session>> by_id_;
  std::unordered_map<std::string, std::weak_ptr<Session>> by_token_;
};

}  // namespace tensorlease::daemon
