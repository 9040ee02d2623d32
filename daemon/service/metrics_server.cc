#include "service/metrics_server.h"

#include <CivetServer.h>
#include <prometheus/exposer.h>

#include <condition_variable>
#include <exception>
#include <mutex>
#include <utility>

#include "base/log.h"
#include "service/metrics.h"

namespace tensorlease::daemon {
namespace {

// Lets the server's threads ask the loop for the status.
class Collector final : public prometheus::Collectable,
                        public std::enable_shared_from_this<Collector> {
 public:
  Collector(Loop& loop, Function<v1::GetStatusResponse()> report)
      : loop_(loop), report_(std::move(report)) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    std::unique_lock lock(mutex_);
    loop_.Post([self = shared_from_this()] { self->Refresh(); });
    refreshed_.wait(lock, [this, seen = refreshes_] { return refreshes_ != seen || closed_; });
    const v1::GetStatusResponse status = status_;
    lock.unlock();
    return MetricsOf(status);
  }

  // Releases the threads that wait, since the loop is about to wait for them.
  void Close() {
    Refresh();
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    refreshed_.notify_all();
  }

 private:
  void Refresh() const {
    const std::scoped_lock lock(mutex_);
    if (!closed_) {
      status_ = report_();
      ++refreshes_;
      refreshed_.notify_all();
    }
  }

  Loop& loop_;
  mutable Function<v1::GetStatusResponse()> report_;
  mutable std::mutex mutex_;
  mutable std::condition_variable refreshed_;
  mutable v1::GetStatusResponse status_;
  mutable uint64_t refreshes_ = 0;
  bool closed_ = false;
};

// CivetWeb says why it cannot start only to its log, on the thread that starts it.
thread_local std::string first_complaint;

int NoteComplaint(const mg_connection*, const char* message) {
  Log(Severity::kDebug, "metrics: {}", message);
  if (first_complaint.empty()) {
    first_complaint = message;
  }
  return 1;
}

const CivetCallbacks& Callbacks() {
  static const CivetCallbacks kCallbacks = [] {
    CivetCallbacks callbacks;
    callbacks.log_message = NoteComplaint;
    return callbacks;
  }();
  return kCallbacks;
}

class MetricsServer final : public Subscription {
 public:
  MetricsServer(const std::string& address, std::shared_ptr<Collector> collector)
      : collector_(std::move(collector)),
        // A peer that connects and says nothing holds a thread until the timeout.
        exposer_({"listening_ports", address, "num_threads", "4", "request_timeout_ms", "2000"},
                 &Callbacks()) {
    exposer_.RegisterCollectable(collector_);
  }
  MetricsServer(const MetricsServer&) = delete;
  MetricsServer& operator=(const MetricsServer&) = delete;
  ~MetricsServer() override { collector_->Close(); }

 private:
  std::shared_ptr<Collector> collector_;
  prometheus::Exposer exposer_;
};

}  // namespace

Result<std::unique_ptr<Subscription>> ServeMetrics(Loop& loop, const std::string& address,
                                                   Function<v1::GetStatusResponse()> report) {
  try {
    return std::make_unique<MetricsServer>(address,
                                           std::make_shared<Collector>(loop, std::move(report)));
  } catch (const std::exception& error) {
    const bool lacks_ipv6 = address.starts_with('[') && first_complaint.starts_with(address);
    const char* advice = lacks_ipv6 ? "an IPv4 host: this CivetWeb was built without IPv6"
                                    : "a free port of this host";
    return Fail(v1::REASON_INTERNAL, "cannot serve metrics on {}: {}. Give metrics.address {}",
                address, first_complaint.empty() ? error.what() : first_complaint, advice);
  }
}

}  // namespace tensorlease::daemon
