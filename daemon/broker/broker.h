// The broker decides who may touch which memory, and when. It is a state machine with no system
// calls and no transport: time, memory and the upstream are handed in, and every API is a thin
// translation onto the calls below. All of it runs on one thread.
//
// A callback may run before its call returns. It must not call the broker.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "broker/lease/regions.h"
#include "broker/request/held_calls.h"
#include "broker/request/request.h"

namespace tensorlease::daemon {

class Broker {
 public:
  explicit Broker(const BrokerParts& parts) : context_{parts} {}

  // Restores the last daemon's state. Call it before any other method. It blocks. The caller must
  // give each returned session an observer, or end it.
  std::vector<saved::Session> Adopt(const SavedItems& items);
  void Observe(SessionId id, std::unique_ptr<SessionObserver> observer) {
    open_sessions_.at(id)->observer = std::move(observer);
  }

  // Resumes the session if `client` has a token, and then frees all but `keep`, if that is set. The
  // observer's first event says that the session is open.
  Result<const Session*> OpenSession(const ClientIdentity& client,
                                     std::unique_ptr<SessionObserver> observer,
                                     const v1::Holdings* keep = nullptr);
  // Ends a session, whatever the cause, unless it has ended.
  void EndSession(SessionId id, const Error& cause, Departure departure = Departure::kUnknown);
  // Ends the session, and also frees the GPU memory that the client had open.
  void ClientExited(SessionId id, ClientExit exit = ClientExit::kSeen);

  // Sessions that have not ended; null if there is none.
  const Session* FindSession(const std::string& token) const;
  const Session* FindSessionOf(const Caller& caller, const std::string& process_key) const;

  Result<> Revoke(const v1::RevokeRequest& request);

  // While the call waits for room or a fence, `given_up` says whether its client has gone. With
  // `parts`, it makes one lease for each, and ignores the request's own size and placement.
  void Lease(const Caller& caller, const v1::LeaseRequest& request, std::function<bool()> given_up,
             Done<v1::LeaseResponse> done, std::vector<v1::LayoutPart> parts = {});
  // For the leases that a payload makes for its outputs.
  Regions& AllRegions() { return regions_; }
  Result<> Release(const Caller& caller, const std::string& token, uint64_t lease_id);
  // Pins a slice, and runs `copy` on a worker. If this or Settle fails, `done` is not called.
  Result<> Copy(const Caller& caller, const std::string& token, const v1::Slice& slice,
                Access access, Function<Result<>(Backing&)> copy, std::function<bool()> given_up,
                Done<> done);

  // See client_regions.h.
  void Borrow(const Caller& caller, const std::string& token, const saved::Alias& alias,
              Done<> done);
  void Return(const Caller& caller, const std::string& token, v1::MemoryKind kind,
              const std::optional<std::string>& name, Done<> done);

  // Use the result to abandon the request.
  std::weak_ptr<Request> Submit(const Caller& caller, Job job, std::shared_ptr<Payload> payload);
  Result<> Settle(const Caller& caller, const v1::SettleRequest& request,
                  std::function<bool()> given_up, Done<v1::SettleResponse> done);
  void EndSequence(const Caller& caller, const v1::EndSequenceRequest& request, Done<> done);

  // Fills in the broker's part of the status.
  void Report(const Caller& caller, v1::GetStatusResponse& status, bool brief = false,
              uint64_t unix_time_ms = 0) const;
  // Counts an inference request that ends before it could be submitted. Either name may be empty.
  [[gnu::cold]] void NoteTurnedAway(const Caller& caller, const std::string& token,
                                    const std::string& model, const Error& error);
  // Logs stuck models and summaries of repeated failures. Call it about once a second.
  void ReviewRequests();
  // Adds to the recent events in the status.
  void Note(const std::string& event) { context_.events.Add(event); }

  // The configuration's limits were changed in place. What is held already stays.
  void LimitsChanged() { context_.waiting_room.LimitsChanged(); }

  // The upstream came, went, or lost regions.
  void UpstreamChanged();

  // Returns the models with unsettled requests that started in this period. For each, it says which
  // new calls can be held without blocking those requests.
  HeldCalls::Models ModelsInUse(TimePoint from, TimePoint to) const;
  // Requests that are held are started later, or else refused by RefuseNewWork.
  HeldCalls& Held() { return held_; }
  // Stops streams safely. Exiting would cancel them at a moment that may crash the upstream.
  void StopStreams(TimePoint started_by);
  bool HasStreams(TimePoint started_by) const;

  // To stop, call RefuseNewWork, EndAllSessions and Exit. After each, wait on the matching
  // condition below.
  void RefuseNewWork();
  void EndAllSessions();
  // Replaces EndAllSessions in a hand-over, and ends only what the next daemon cannot adopt.
  void EndGpuLeases();
  // Leaves the sequence ends that have not been sent to the next daemon.
  void SendNoMoreEnds() { sequences_.SendNoMoreEnds(); }
  // The last step of a hand-over.
  void SaveForNextDaemon();
  // Gives up on fences and on clients' GPU mappings. The upstream must have been closed.
  void Exit();
  bool HasRequests() const { return !requests_.unsettled.empty(); }
  bool NeedsUpstream() const;
  bool NeedsUpstreamToHandOver() const;
  bool Idle() const;
  // If true, the saved state must be kept after the daemon stops.
  bool KeepsRegistrations() const { return !regions_.kept.Empty(); }

 private:
  Result<std::shared_ptr<Session>> Authenticate(const Caller& caller, const std::string& token,
                                                bool may_have_ended = false);
  // The same, but an empty token gives null.
  Result<std::shared_ptr<Session>> AuthenticateIfGiven(const Caller& caller,
                                                       const std::string& token) {
    return token.empty() ? std::shared_ptr<Session>() : Authenticate(caller, token);
  }
  Result<> CheckNotStopping() const;
  std::shared_ptr<Session> AddSession(SessionId id, const ClientIdentity& client, Charges charges);
  Result<std::shared_ptr<Session>> NewSession(ClientIdentity client);
  Result<std::shared_ptr<Session>> ResumeSession(const ClientIdentity& client);
  void TellOfEnd(const Session& session, const Error& cause, Departure departure);
  void ReportInFlight(v1::GetStatusResponse& status) const;
  void KeepOnly(Session& session, const v1::Holdings& keep);
  void AdoptLease(const saved::Lease& lease);
  void AdoptAliases(const SavedItems& items);

  BrokerContext context_;
  IdCounter session_ids_{context_.journal, "session ids", &saved::Item::set_session_ids_up_to};
  // Holds the sessions that have not ended.
  std::map<SessionId, std::shared_ptr<Session>> open_sessions_;
  Regions regions_{context_};
  Sequences sequences_{context_};
  Requests requests_{context_, regions_, sequences_};
  HeldCalls held_;
  // The tokens of sessions that were revoked while their clients were disconnected.
  std::set<std::string> revoked_tokens_;
  // As the log last said.
  std::set<std::string> stuck_models_;
  uint64_t abandoned_sessions_ = 0;
  std::optional<TimePoint> upstream_lost_at_;
  bool upstream_seen_ = false;
  bool stopping_ = false;
};

}  // namespace tensorlease::daemon
