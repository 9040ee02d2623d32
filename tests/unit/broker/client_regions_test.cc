// Borrowed memory among orders of events drawn from a seed: workers that register the same file,
// give up on requests, and die, while the upstream breaks calls and restarts.
#include "broker/client_memory/client_regions.h"

#include <gtest/gtest.h>

#include <random>

#include "base/log.h"
#include "broker/broker.h"
#include "fake_journal.h"
#include "fake_memory.h"
#include "simulated_payload.h"

namespace tensorlease::daemon {
namespace {

constexpr uint64_t kFileBytes = 16;
constexpr Caller kWorker = {.pid = 1, .uid = 1000};

class TheOneFile final : public Backing {
 public:
  explicit TheOneFile(const std::string& key)
      : address_{.byte_size = kFileBytes, .key = key, .inode = 7} {}

  const RegionAddress& Address() const override { return address_; }
  Result<> Verify() const override { return {}; }
  Result<> Read(uint64_t /*offset*/, std::span<char> /*into*/) const override { return {}; }
  Result<> Write(uint64_t /*offset*/, std::span<const char> /*from*/) override { return {}; }

 private:
  RegionAddress address_;
};

class Workers {
 public:
  explicit Workers(uint64_t seed) : random_(seed) {
    upstream_.on_change = [this] { broker_.UpstreamChanged(); };
    for (std::string& token : tokens_) {
      token = Open();
    }
  }

  void Run() {
    for (int step = 0; step < 400; ++step) {
      Step();
      CheckNothingIsSentOverAnAbandonedRequest();
      CheckNoKeyIsRegisteredTwice();
    }
    for (const std::string& token : tokens_) {
      broker_.ClientExited(broker_.FindSession(token)->id);
    }
    upstream_.Recover();
    scheduler_.Settle();
    EXPECT_TRUE(broker_.Idle());
    EXPECT_TRUE(upstream_.regions.empty());
    EXPECT_LE(journal_.items.size(), 2) << "only the two counters stay saved";
    EXPECT_EQ(calls_open_, 0);
  }

  int served = 0;

 private:
  uint64_t Below(uint64_t limit) { return random_() % limit; }
  std::string AnyName() { return Below(2) == 0 ? "input" : "output"; }

  std::string Open() {
    return broker_.OpenSession({.caller = kWorker}, std::make_unique<SessionObserver>())
        .value()
        ->token;
  }

  Done<> Counted() {
    ++calls_open_;
    return [this](const Result<>&) { --calls_open_; };
  }

  void Step() {
    std::string& token = tokens_.at(Below(tokens_.size()));
    const uint64_t draw = Below(100);
    if (draw < 25) {
      scheduler_.RunQueued();
    } else if (draw < 55 && !scheduler_.events.empty()) {
      scheduler_.RunEvent(Below(scheduler_.events.size()));
    } else if (draw < 65) {
      Register(token);
    } else if (draw < 82) {
      Infer(token);
    } else if (draw < 92 && !requests_.empty()) {
      GiveUp(requests_.size() - 1 - Below(std::min<size_t>(requests_.size(), 4)));
    } else if (draw < 95) {
      broker_.Return(kWorker, token, v1::MEMORY_KIND_HOST, AnyName(), Counted());
    } else if (draw < 97) {
      broker_.ClientExited(broker_.FindSession(token)->id);
      token = Open();
    } else if (draw < 99) {
      upstream_.BreakCall(random_());
    } else {
      upstream_.Crash();
      upstream_.Recover();
    }
  }

  void Register(const std::string& token) {
    saved::Alias alias;
    alias.set_name(AnyName());
    alias.set_kind(v1::MEMORY_KIND_HOST);
    alias.set_key("/file");
    alias.set_byte_size(kFileBytes);
    broker_.Borrow(kWorker, token, alias, Counted());
  }

  void Infer(const std::string& token) {
    const saved::Alias* alias = FindAlias(*broker_.FindSession(token), AnyName());
    if (alias == nullptr) {
      return;
    }
    const size_t index = requests_.size();
    v1::Slice slice;
    slice.set_lease_id(alias->lease_id());
    slice.set_offset(Below(3) * 4);
    slice.set_byte_size(8);
    auto done = [this, index, counted = Counted()](const Result<>& reply) mutable {
      counted({});
      served += reply ? 1 : 0;
      answered_before_.emplace(index, requests_.size());
    };
    requests_.emplace_back();
    requests_[index] = SimulatedPayload::Submit(
        broker_, upstream_, kWorker, {.session = token, .model = "plain"},
        {.id = std::to_string(index), .slices = {{slice, Access::kWrite}}}, std::move(done));
  }

  void GiveUp(size_t index) {
    if (const auto inference = requests_[index].lock()) {
      inference->Abandon(MakeError(v1::REASON_TIMEOUT, "it took too long"));
    }
  }

  // Requests may overlap, unless one was made after the caller of the other had its answer.
  void CheckNothingIsSentOverAnAbandonedRequest() {
    for (const auto& late : upstream_.requests) {
      const auto answered = answered_before_.find(std::stoul(late->id));
      if (!late->running || answered == answered_before_.end()) {
        continue;
      }
      for (const auto& next : upstream_.requests) {
        EXPECT_FALSE(next->running && std::stoul(next->id) >= answered->second &&
                     next->touches[0].range.Overlaps(late->touches[0].range))
            << "request " << late->id << " may overwrite the answer of " << next->id;
      }
    }
  }

  void CheckNoKeyIsRegisteredTwice() {
    std::set<std::string> keys;
    for (const auto& [name, address] : upstream_.regions) {
      EXPECT_TRUE(keys.insert(address.key).second) << address.key;
    }
  }

  std::mt19937_64 random_;
  std::array<std::string, 2> tokens_;
  int calls_open_ = 0;
  std::vector<std::weak_ptr<Request>> requests_;
  // For each request that has been answered, how many had been made by then.
  std::map<size_t, size_t> answered_before_;
  Config config_;
  FakeJournal journal_;
  ManualScheduler scheduler_;
  FakeMemory memory_{{.name = kHostPool}};
  SimulatedUpstream upstream_{scheduler_};
  Broker broker_{{.scheduler = scheduler_,
                  .upstream = upstream_,
                  .host_memory = memory_,
                  .cuda_memory = memory_,
                  .journal = journal_,
                  .config = config_,
                  .new_secret = [last = uint64_t{0}]() mutable { return ++last; },
                  .open_clients_file =
                      [](const std::string& key, uint32_t /*uid*/) {
                        return Result<std::unique_ptr<Backing>>(std::make_unique<TheOneFile>(key));
                      }}};
};

TEST(ClientRegions, NoLateOutputLandsInANewerResultAndNothingOutlivesItsOwner) {
  StartLogging("error");
  constexpr int kSchedules = 200;
  int served = 0;
  for (int seed = 0; seed < kSchedules && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Workers workers(seed);
    workers.Run();
    served += workers.served;
  }
  EXPECT_GT(served, kSchedules);
}

}  // namespace
}  // namespace tensorlease::daemon
