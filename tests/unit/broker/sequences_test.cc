#include <gtest/gtest.h>

#include "broker/broker.h"
#include "fake_journal.h"
#include "fake_memory.h"
#include "simulated_payload.h"

namespace tensorlease::daemon {
namespace {

class OneSequence : public testing::Test {
 protected:
  ~OneSequence() override {
    broker_.ClientExited(session_->id);
    scheduler_.Settle();
  }

  void Step(uint64_t number, bool takes_workers = false) {
    Job job = {.session = session_->token, .model = "stateful", .number = number};
    job.step = {.start = number == 1};
    job.step->sequence.set_id(1);
    SimulatedPayload::Submit(
        broker_, upstream_, session_->caller, std::move(job),
        {.id = std::to_string(number), .channel = 1, .takes_workers = takes_workers},
        [this, number](const Result<>& answer) { answers_.emplace(number, answer); });
  }

  std::map<uint64_t, Result<>> answers_;
  Config config_;
  FakeJournal journal_;
  ManualScheduler scheduler_;
  FakeMemory memory_{{.name = kHostPool}};
  SimulatedUpstream upstream_{scheduler_};
  uint64_t secrets_ = 0;
  Broker broker_{{.scheduler = scheduler_,
                  .upstream = upstream_,
                  .host_memory = memory_,
                  .cuda_memory = memory_,
                  .journal = journal_,
                  .config = config_,
                  .new_secret = [this] { return ++secrets_; }}};
  const Session* session_ = broker_.OpenSession({}, std::make_unique<SessionObserver>()).value();
};

TEST_F(OneSequence, AStepThatIsBeingCopiedIsNotSentAfterOneThatDidNotRun) {
  Step(1);
  scheduler_.Settle();
  Step(2);
  Step(3, /*takes_workers=*/true);
  // The third is prepared, and a worker takes it again, while the upstream has the second.
  scheduler_.RunEvent(1);
  ASSERT_EQ(scheduler_.events.size(), 2);
  const auto second = upstream_.requests.front();
  upstream_.requests.clear();
  second->done(Failure(Settled(MakeError(v1::REASON_OVERLOADED, "the queue is full"))));
  scheduler_.Settle();

  ASSERT_FALSE(answers_.at(3));
  EXPECT_EQ(answers_.at(3).error().reason(), v1::REASON_SEQUENCE_STEP_MISSED);
  EXPECT_EQ(answers_.at(3).error().outcome(), v1::OUTCOME_NOT_RUN);
  Step(4);
  scheduler_.Settle();
  EXPECT_TRUE(answers_.at(4)) << "the sequence has missed no step that followed, so it goes on";
}

}  // namespace
}  // namespace tensorlease::daemon
