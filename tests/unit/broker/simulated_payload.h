// Stands for an API: it hands a job to the simulated upstream, and reports its one answer.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "broker/broker.h"
#include "simulated_upstream.h"

namespace tensorlease::daemon {

class SimulatedPayload final : public Payload,
                               public std::enable_shared_from_this<SimulatedPayload> {
 public:
  struct Script {
    std::string id;
    std::vector<std::pair<v1::Slice, Access>> slices;
    // As in the Plan.
    uint64_t channel = 0;
    // Whether a worker has the request before it is sent, and after.
    bool takes_workers = false;
  };

  static std::weak_ptr<Request> Submit(Broker& broker, SimulatedUpstream& upstream,
                                       const Caller& caller, Job job, Script script, Done<> answer);

  SimulatedPayload(SimulatedUpstream& upstream, const Job& job, Script script, Done<> answer);

  void Start(std::shared_ptr<Request> request) override;
  void Send() override;
  void Fail(Error error) override;
  void Stop() override;

 private:
  // Runs `then` if the request may go on.
  void AfterWorker(Task then);

  SimulatedUpstream& upstream_;
  std::string model_;
  bool ends_;
  Script script_;
  Done<> answer_;
  std::shared_ptr<Request> request_;
  Task cancel_;
};

}  // namespace tensorlease::daemon
