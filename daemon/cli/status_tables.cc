#include "cli/status_tables.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <map>
#include <vector>

#include "cli/status_words.h"
#include "cli/table.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

using Status = v1::GetStatusResponse;

// The rows that a table shows, in falling order of weight; equals stay as they came.
template <typename Row>
class Selection {
 public:
  Selection(const google::protobuf::RepeatedPtrField<Row>& all, size_t most, bool all_rows,
            auto weight) {
    std::multimap<decltype(weight(Row())), const Row*, std::greater<>> ranking;
    for (const Row& row : all) {
      ranking.emplace(weight(row), &row);
    }
    for (const auto& [rank, row] : ranking) {
      if (all_rows || rows_.size() < most) {
        rows_.push_back(row);
      } else {
        ++left_out_;
      }
    }
  }

  const std::vector<const Row*>& Rows() const { return rows_; }

  std::string Format(const Table& table) const {
    const std::string rest = fmt::format("... and {} more, which --all shows\n", left_out_);
    return rows_.empty() ? "" : table.Format() + (left_out_ > 0 ? rest : "");
  }

 private:
  std::vector<const Row*> rows_;
  size_t left_out_ = 0;
};

constexpr size_t kMostRows = 20;
constexpr size_t kMostEvents = 10;

std::string Size(uint64_t bytes) {
  return bytes == 0 ? "0" : FormatBytes(bytes);
}

std::string Percentiles(const v1::Latency& latency) {
  if (latency.p99_us() == 0) {
    return "-";
  }
  return fmt::format("{} / {}", FormatDuration(DurationFromMicros(latency.p50_us())),
                     FormatDuration(DurationFromMicros(latency.p99_us())));
}

std::string LastCall(const v1::SessionStatus& session) {
  if (session.ended()) {
    return "ended, draining";
  }
  if (session.awaiting_resume()) {
    return "awaiting resume";
  }
  return session.idle_ms() < 1000 ? "now" : Age(session.idle_ms()) + " ago";
}

std::string Remark(const v1::LeaseStatus& lease) {
  if (lease.shared_with() > 0) {
    return fmt::format("borrowed {}, SHARED with {}", lease.path(),
                       Count(lease.shared_with(), "other session"));
  }
  if (lease.borrowed()) {
    return lease.path().empty() ? "borrowed" : "borrowed " + lease.path();
  }
  return lease.fallback_reason().empty() ? "" : "in place of a GPU: " + lease.fallback_reason();
}

// In local time, with the date if it was over half a day ago.
std::string TimeOf(const v1::Event& event) {
  constexpr std::time_t kHalfADay = 12 * 60 * 60;
  const auto then = static_cast<std::time_t>(event.unix_time_ms() / 1000);
  std::tm local = {};
  localtime_r(&then, &local);
  std::array<char, 32> text = {};
  const bool recent = std::time(nullptr) - then < kHalfADay;
  return {text.data(), std::strftime(text.data(), text.size(), recent ? "%T" : "%F %T", &local)};
}

}  // namespace

std::string MemoryTable(const Status& status) {
  Table table;
  table.AddRow({"MEMORY", "LIMIT", "LEASED", "DRAINING", "WAITING", "REFUSED"});
  for (const v1::MemoryStatus& memory : status.memory()) {
    table.AddRow({memory.name(), memory.limit_bytes() == 0 ? "none" : Size(memory.limit_bytes()),
                  Size(memory.leased_bytes()), Size(memory.draining_bytes()),
                  std::to_string(memory.waiting()), std::to_string(memory.refused())});
  }
  return status.memory().empty() ? "" : table.Format();
}

std::string ModelTable(const Status& status, bool all_rows) {
  const Selection models(status.models(), kMostRows, all_rows, [](const v1::ModelStatus& model) {
    return std::pair(model.requests_per_second(), model.requests());
  });
  Table table;
  table.AddRow({"MODEL", "REQUESTS", "FAILED", "RATE", "DAEMON P50 / P99", "TRITON P50 / P99"});
  for (const v1::ModelStatus* model : models.Rows()) {
    const double rate = model->requests_per_second();
    table.AddRow({model->name().empty() ? "(others)" : model->name(),
                  std::to_string(model->requests()), std::to_string(model->failures()),
                  fmt::format("{:.{}f}/s", rate, rate > 0 && rate < 10 ? 1 : 0),
                  Percentiles(model->daemon_time()), Percentiles(model->upstream_time())});
  }
  return models.Format(table);
}

std::string SessionTable(const Status& status, bool all_rows) {
  const Selection sessions(status.sessions(), kMostRows, all_rows,
                           [](const v1::SessionStatus& session) { return session.held_bytes(); });
  const bool any_unit = std::ranges::any_of(
      sessions.Rows(), [](const v1::SessionStatus* session) { return !session->unit().empty(); });
  Table table;
  const auto add = [&](std::vector<std::string> cells) {
    constexpr int kUnitColumn = 3;
    if (!any_unit) {
      cells.erase(cells.begin() + kUnitColumn);
    }
    table.AddRow(std::move(cells));
  };
  add({"SESSION", "PID", "USER", "UNIT", "LEASES", "HELD", "IN FLIGHT", "SEQUENCES", "AGE",
       "LAST CALL"});
  // A look-up may go over the network, and a thousand sessions may share one user.
  std::map<uint32_t, std::string> users;
  for (const v1::SessionStatus* session : sessions.Rows()) {
    if (!users.contains(session->uid())) {
      users[session->uid()] = UserName(session->uid());
    }
    add({SessionLabel(session->id(), session->name()),
         session->pid() == 0 ? "?" : std::to_string(session->pid()), users[session->uid()],
         session->unit().empty() ? "-" : session->unit(), std::to_string(session->leases()),
         Size(session->held_bytes()), std::to_string(session->in_flight()),
         std::to_string(session->sequences()), Age(session->age_ms()), LastCall(*session),
         session->triton_api() ? "Triton API" : ""});
  }
  return sessions.Format(table);
}

std::string LeaseTable(const Status& status, bool all_rows) {
  const Selection leases(status.leases(), kMostRows, all_rows, [](const v1::LeaseStatus& lease) {
    const bool unusual = lease.shared_with() > 0 || lease.state() != "leased";
    return std::pair(unusual, lease.byte_size());
  });
  std::map<uint64_t, std::string> session_names;
  for (const v1::SessionStatus& session : status.sessions()) {
    session_names[session.id()] = session.name();
  }
  Table table;
  table.AddRow({"LEASE", "SESSION", "MEMORY", "SIZE", "STATE", "REGISTRATION", "PINS", "AGE"});
  for (const v1::LeaseStatus* lease : leases.Rows()) {
    table.AddRow({std::to_string(lease->id()),
                  SessionLabel(lease->session_id(), session_names[lease->session_id()]),
                  ShortMemoryName(lease->memory()), Size(lease->byte_size()), lease->state(),
                  lease->registration(), std::to_string(lease->pins()), Age(lease->age_ms()),
                  Remark(*lease)});
  }
  return leases.Format(table);
}

std::string EventTable(const Status& status, bool all_rows) {
  // They come newest first, whatever the wall clock did between them.
  const Selection events(status.events(), kMostEvents, all_rows,
                         [](const v1::Event& /*event*/) { return 0; });
  Table table;
  for (const v1::Event* event : events.Rows()) {
    table.AddRow({TimeOf(*event), event->text()});
  }
  return events.Format(table);
}

}  // namespace tensorlease::daemon
