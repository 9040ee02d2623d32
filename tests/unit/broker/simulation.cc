#include "simulation.h"

#include <algorithm>
#include <random>
#include <tuple>

#include "base/request_counts.h"
#include "broker/broker.h"
#include "fake_journal.h"
#include "fake_memory.h"
#include "simulated_payload.h"

namespace tensorlease::daemon {
namespace {

using Touch = SimulatedUpstream::Touch;

constexpr int kSteps = 400;
constexpr uint64_t kLeaseBytes = 32;
constexpr uint64_t kSliceBytes = 8;
constexpr Caller kCaller = {.pid = 1, .uid = 1000};

Config TightLimits() {
  Config config;
  config.models["plain"] = {.max_in_flight = 2, .max_queued = 3};
  config.limits.total.memory = 6 * kLeaseBytes;
  config.limits.per_session = {.leases = 4, .requests = 8};
  return config;
}

struct HeldLease {
  std::string key;
  bool on_gpu = false;
};

struct Client {
  SessionId id;
  std::string token;
  bool exited = false;
  // Those that it has been given and has not released.
  std::map<uint64_t, HeldLease> leases;
};

struct Record {
  Client* client = nullptr;
  std::weak_ptr<Request> inference;
  int answers = 0;
  // The client has been told that it may use the slices again.
  bool settled = false;
};

class World {
 public:
  explicit World(const SimulationOptions& options) : random_(options.seed) {
    upstream_.skips_fences = options.upstream_skips_fences;
    upstream_.on_change = [this] { broker_.UpstreamChanged(); };
  }

  SimulationReport Run() {
    for (int step = 0; step < kSteps; ++step) {
      Step();
      CheckEveryStep();
    }
    WindDown();
    CheckAtTheEnd();
    return report_;
  }

 private:
  uint64_t Below(uint64_t limit) { return random_() % limit; }
  bool OneIn(uint64_t odds) { return Below(odds) == 0; }
  auto& AnyOf(auto& items) { return *std::next(items.begin(), Below(items.size())); }

  void Require(bool holds, const char* promise) {
    if (!holds && !report_.violation) {
      report_.violation = promise;
    }
  }

  void Step() {
    const uint64_t draw = Below(100);
    if (draw < 25) {
      scheduler_.RunQueued();
    } else if (draw < 60 && !scheduler_.events.empty()) {
      scheduler_.RunEvent(Below(scheduler_.events.size()));
    } else if (draw < 94) {
      ClientStep();
    } else {
      FaultStep();
    }
  }

  void ClientStep() {
    if (std::ranges::count(clients_, false, &Client::exited) < 2) {
      const Session* session =
          broker_.OpenSession({.caller = kCaller}, std::make_unique<SessionObserver>()).value();
      clients_.push_back({.id = session->id, .token = session->token});
    }
    Client* client = &AnyOf(clients_);
    while (client->exited) {
      client = &AnyOf(clients_);
    }
    const uint64_t draw = Below(100);
    if (draw < (client->leases.empty() ? 60 : 8)) {
      Lease(*client);
    } else if (draw < 72) {
      Infer(*client);
    } else if (draw < 90 && !requests_.empty()) {
      GiveUp(requests_.size() - Below(std::min<size_t>(requests_.size(), 6)));
    } else if (draw < 95 && !client->leases.empty()) {
      const uint64_t lease = AnyOf(client->leases).first;
      client->leases.erase(lease);
      std::ignore = broker_.Release(kCaller, client->token, lease);
    } else if (draw < 96) {
      CloseStream(*client);
    } else if (draw < 99) {
      Exit(*client);
    }
  }

  void FaultStep() {
    const uint64_t draw = Below(100);
    host_.full = OneIn(10);
    scheduler_.Advance(std::chrono::milliseconds(Below(100)));
    if (!upstream_.Available() || draw < 10) {
      upstream_.Recover();
    } else if (draw < 70) {
      upstream_.BreakCall(random_());
    } else if (draw < 80) {
      upstream_.UnregisterAll();
    } else if (draw < 86) {
      upstream_.Partition();
    } else if (draw < 92) {
      upstream_.Crash();
      upstream_.copies = OneIn(4) ? Upstream::Copies::kAll : Upstream::Copies::kNone;
    } else if (draw < 96 && !host_.regions.empty()) {
      AnyOf(host_.regions).second.clear();
    }
  }

  void Lease(Client& client) {
    v1::LeaseRequest request;
    request.set_session(client.token);
    request.set_byte_size(kLeaseBytes);
    request.mutable_placement()->set_memory(OneIn(3) ? v1::MEMORY_KIND_CUDA : v1::MEMORY_KIND_HOST);
    request.set_register_meanwhile(OneIn(2));
    broker_.Lease(kCaller, request, nullptr, [&client](const Result<v1::LeaseResponse>& leased) {
      if (leased) {
        const v1::LeaseInfo& lease = leased->leases(0);
        client.leases[lease.id()] = {.key = lease.path() + lease.cuda_ipc_handle(),
                                     .on_gpu = lease.memory() == v1::MEMORY_KIND_CUDA};
      }
    });
  }

  v1::Slice AnySlice(Client& client) {
    v1::Slice slice;
    slice.set_lease_id(AnyOf(client.leases).first);
    slice.set_offset(Below(kLeaseBytes / kSliceBytes) * kSliceBytes);
    slice.set_byte_size(kSliceBytes);
    return slice;
  }

  Job AnyJob(const Client& client, bool is_step) {
    Job job = {.session = client.token,
               .model = is_step ? "stateful" : (OneIn(6) ? "decoupled" : "plain"),
               .number = requests_.size(),
               .queue_timeout_us = Below(2) * 1000};
    if (job.model == "stateful") {
      job.step = {.start = OneIn(5), .start_if_closed = OneIn(2), .end = OneIn(5)};
      job.step->sequence.set_id(1);
    }
    return job;
  }

  // Steps come in runs, or they would seldom be under way together.
  void Infer(Client& client) {
    const bool is_step = OneIn(4);
    do {
      Submit(client, is_step);
    } while (is_step && OneIn(2));
  }

  // A request's number is its place in `requests_`, from 1.
  void Submit(Client& client, bool is_step) {
    Record& record = requests_.emplace_back(Record{.client = &client});
    Job job = AnyJob(client, is_step);
    SimulatedPayload::Script script = {.id = std::to_string(job.number),
                                       .channel = job.step && !OneIn(4) ? 1U : 0U,
                                       .takes_workers = OneIn(4)};
    if (!client.leases.empty()) {
      script.slices.emplace_back(AnySlice(client), Access::kRead);
    }
    if (!client.leases.empty() && job.model != "decoupled" && !OneIn(4)) {
      script.slices.emplace_back(AnySlice(client), Access::kWrite);
    }
    auto answer = [this, &record](const Result<>& result) {
      ++record.answers;
      record.settled = result || result.error().settled();
      report_.requests_served += result ? 1 : 0;
    };
    record.inference = SimulatedPayload::Submit(broker_, upstream_, kCaller, std::move(job),
                                                std::move(script), std::move(answer));
  }

  void GiveUp(uint64_t number) {
    Record& record = requests_.at(number - 1);
    if (const auto inference = record.inference.lock()) {
      inference->Abandon(MakeError(v1::REASON_TIMEOUT, "it took too long"), OneIn(2));
    }
    v1::SettleRequest settle;
    settle.set_session(record.client->token);
    settle.set_number(number);
    std::ignore = broker_.Settle(kCaller, settle, nullptr,
                                 [&record](const auto& done) { record.settled |= !!done; });
  }

  // It goes on holding its GPU memory, which cannot be taken from it.
  void CloseStream(Client& client) {
    std::erase_if(client.leases, [](const auto& lease) { return !lease.second.on_gpu; });
    broker_.EndSession(client.id, MakeError(v1::REASON_CANCELLED, "its stream closed"));
  }

  void Exit(Client& client) {
    client.exited = true;
    client.leases.clear();
    broker_.ClientExited(client.id);
  }

  static bool Holds(const Client& client, const std::string& key) {
    return std::ranges::any_of(client.leases,
                               [&](const auto& lease) { return lease.second.key == key; });
  }

  void CheckEveryStep() {
    std::vector<Touch> touched;
    for (const auto& running : upstream_.requests) {
      // Those with no id are the daemon's own ends of sequences.
      if (running->running && !running->id.empty()) {
        CheckTouches(*running, touched);
      }
    }
    for (const auto& [name, address] : upstream_.regions) {
      Require(address.kind == v1::MEMORY_KIND_HOST || gpu_.regions.contains(address.key),
              "GPU memory is not freed while the upstream has it");
    }
    for (const Client& client : clients_) {
      for (const auto& [id, lease] : client.leases) {
        Require((lease.on_gpu ? gpu_ : host_).regions.contains(lease.key),
                "memory is not freed while its client has it");
        Require(lease.on_gpu || journal_.items.contains(JournalKey(LeaseId{id})),
                "a lease is saved for as long as its client has it");
      }
    }
    uint64_t allocated = 0;
    for (const auto& [key, bytes] : host_.regions) {
      allocated += bytes.size();
    }
    Require(allocated <= config_.limits.total.memory, "no more is allocated than the quota allows");
    Require(!upstream_.sequence_taken_over, "no start takes over a live sequence");
    Require(!upstream_.step_overtook, "the steps of a sequence run in order");
  }

  void CheckTouches(const SimulatedUpstream::Request& running, std::vector<Touch>& touched) {
    const Record& record = requests_.at(std::stoul(running.id) - 1);
    for (const Touch& touch : running.touches) {
      if (!Holds(*record.client, touch.key)) {
        continue;
      }
      Require(!record.settled, "a request that has settled touches no memory");
      for (const Touch& other : touched) {
        Require(other.key != touch.key || !other.range.Overlaps(touch.range) ||
                    (!other.writes && !touch.writes),
                "no request writes what another uses");
      }
      touched.push_back(touch);
    }
  }

  void WindDown() {
    upstream_.Recover();
    for (Client& client : clients_) {
      Exit(client);
    }
    // Leases that wait for room notice only by the clock that their clients have gone.
    for (int round = 0; round < 3; ++round) {
      scheduler_.Settle();
      scheduler_.Advance(std::chrono::seconds(1));
    }
  }

  void CheckAtTheEnd() {
    Require(broker_.Idle(), "the broker holds nothing once all clients have gone");
    Require(host_.regions.empty() && gpu_.regions.empty(), "no memory outlives its owner");
    Require(upstream_.regions.empty(), "no registration outlives its owner");
    Require(std::ranges::includes(upstream_.unreachable_sequences, upstream_.live_sequences),
            "no sequence outlives its owner");
    Require(journal_.items.size() <= 2, "nothing but the two counters stays saved");
    for (const Record& request : requests_) {
      Require(request.answers == 1, "each request is answered once");
    }
    v1::GetStatusResponse status;
    broker_.Report(kCaller, status);
    uint64_t counted = 0;
    for (const v1::ModelStatus& model : status.models()) {
      counted += CountAll(model.traffic().total());
    }
    Require(counted == requests_.size(), "each request is counted once");
  }

  std::mt19937_64 random_;
  SimulationReport report_;
  std::deque<Client> clients_;
  std::deque<Record> requests_;
  Config config_ = TightLimits();
  FakeJournal journal_;
  ManualScheduler scheduler_;
  FakeMemory host_{{.name = kHostPool}};
  FakeMemory gpu_{{.kind = v1::MEMORY_KIND_CUDA, .name = "GPU-0", .limit = 4 * kLeaseBytes}};
  SimulatedUpstream upstream_{scheduler_};
  Broker broker_{{.scheduler = scheduler_,
                  .upstream = upstream_,
                  .host_memory = host_,
                  .cuda_memory = gpu_,
                  .journal = journal_,
                  .config = config_,
                  .new_secret = [this] { return random_(); }}};
};

}  // namespace

SimulationReport Simulate(const SimulationOptions& options) {
  return World(options).Run();
}

}  // namespace tensorlease::daemon
