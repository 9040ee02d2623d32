// The C++ client's driver. tests/conformance/README.md has the protocol.
#include <algorithm>
#include <any>
#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>
#include <boost/json/value_from.hpp>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <mutex>
#include <sstream>
#include <thread>

#include "json.h"

namespace conformance {
namespace {

using tensorlease::Client;
using tensorlease::Io;
using tensorlease::Model;
using tensorlease::Ring;
using tensorlease::Sequence;
using tensorlease::Stream;
using View = tensorlease::View<const std::int32_t>;

// A map that many threads use.
template <typename Key, typename Value>
class Shared {
 public:
  Value Get(const Key& key) {
    const std::scoped_lock lock(mutex_);
    return values_[key];
  }
  void Set(const Key& key, Value value) {
    const std::scoped_lock lock(mutex_);
    std::swap(values_[key], value);
  }

 private:
  std::mutex mutex_;
  std::map<Key, Value> values_;
};

struct OpenedSequence {
  Sequence sequence;
  bool shared = false;
};

struct State {
  Shared<std::string, std::any> objects;
  Shared<std::int64_t, std::stop_source> cancellations;
  std::mutex printing;
};

// Has a method for each `op`, which may fill in the reply.
class Command {
 public:
  Command(State* state, json::object fields) : state_(state), fields_(std::move(fields)) {}

  void Execute() {
    static const std::map<std::string, void (Command::*)()> kOperations{
        {"connect", &Command::Connect},
        {"model", &Command::GetModel},
        {"describe", &Command::Describe},
        {"infer", &Command::Infer},
        {"lease", &Command::Lease},
        {"pool", &Command::Pool},
        {"acquire", &Command::Acquire},
        {"write", &Command::Write},
        {"run", &Command::Run},
        {"gpu_handle", &Command::GpuHandle},
        {"view", &Command::TakeView},
        {"peek", &Command::Peek},
        {"sequence", &Command::OpenSequence},
        {"step", &Command::Step},
        {"end", &Command::End},
        {"stream", &Command::OpenStream},
        {"next", &Command::Next},
        {"close", &Command::Close},
        {"cancel", &Command::Cancel}};
    try {
      (this->*kOperations.at(Text("op")))();
    } catch (const tensorlease::Error& error) {
      reply_["error"] = ToJson(error);
    } catch (const std::exception& error) {
      reply_["error"] = {{"reason", "OTHER"}, {"message", error.what()}};
    }
    reply_["id"] = fields_.at("id");
    const std::scoped_lock lock(state_->printing);
    std::cout << json::serialize(reply_) << '\n' << std::flush;
  }

 private:
  std::string Text(std::string_view name) const { return Field<std::string>(fields_, name); }
  void Keep(std::any object) { state_->objects.Set(Text("as"), std::move(object)); }

  template <typename T>
  T On() const {
    return std::any_cast<T>(state_->objects.Get(Text("on")));
  }

  std::stop_source Cancellation(std::string_view field) const {
    return state_->cancellations.Get(Field<std::int64_t>(fields_, field));
  }

  tensorlease::InferOptions Options() const {
    tensorlease::InferOptions options = ReadOptions(fields_);
    options.cancel = Cancellation("id").get_token();
    return options;
  }

  // `runner` is a model or a sequence.
  void InferOn(const auto& runner) {
    const tensorlease::Tensors inputs = ReadInputs(fields_);
    const tensorlease::InferOptions options = Options();
    if (!fields_.contains("times")) {
      reply_ = ToJson(runner.Infer(inputs, options));
      return;
    }
    std::vector<tensorlease::Future> futures(Field<std::size_t>(fields_, "times"));
    json::array results(futures.size());
    const auto attempt = [&results](std::size_t index, const auto& action) {
      try {
        action();
      } catch (const tensorlease::Error& error) {
        results[index] = json::object{{"error", ToJson(error)}};
      }
    };
    for (std::size_t index = 0; index < futures.size(); ++index) {
      attempt(index, [&] { futures[index] = runner.InferAsync(inputs, options); });
    }
    for (std::size_t index = 0; index < futures.size(); ++index) {
      if (futures[index]) {
        attempt(index, [&] { results[index] = ToJson(futures[index].Get()); });
      }
    }
    reply_["results"] = std::move(results);
  }

  void Connect() {
    Keep(tensorlease::Connect({.name = Text("name"),
                               .socket = Text("socket"),
                               .wait = ReadMilliseconds(fields_, "wait_ms", {})}));
  }
  void GetModel() { Keep(On<Client>().GetModel(Text("name"), {.version = Text("version")})); }
  void Describe() { reply_ = ToJson(On<Model>().Describe()); }
  void Infer() { InferOn(On<Model>()); }
  void Lease() {
    const tensorlease::Duration wait = ReadMilliseconds(fields_, "wait_ms", {});
    Keep(On<Model>().Lease(ReadLayout(fields_), tensorlease::kForever, wait));
  }
  void Pool() {
    Keep(On<Model>().LeaseRing(Field<std::size_t>(fields_, "size"), ReadLayout(fields_)));
  }
  void Acquire() { Keep(On<Ring>().Acquire(ReadMilliseconds(fields_, "timeout_ms"))); }
  void Run() { reply_ = ToJson(On<Io>().Infer(Options())); }
  void TakeView() { Keep(On<Io>()[Text("name")].Values<std::int32_t>()); }
  void OpenStream() { Keep(On<Model>().InferStream(ReadInputs(fields_), Options())); }
  void End() { On<OpenedSequence>().sequence.End(); }
  void Cancel() { Cancellation("target").request_stop(); }

  void Write() {
    for (const auto& [name, tensor] : ReadInputs(fields_)) {
      On<Io>().Write(name, tensor);
    }
  }

  void GpuHandle() {
    const tensorlease::LeaseInfo lease = On<Io>().leases().at(0);
    std::ostringstream hex;
    for (const unsigned char byte : lease.cuda_ipc_handle) {
      hex << std::hex << std::setw(2) << std::setfill('0') << int{byte};
    }
    reply_ = {{"handle", hex.str()}, {"device", lease.device}};
  }

  void Peek() {
    const auto view = On<View>();
    reply_["values"] = json::array(view.begin(), view.end());
  }

  void OpenSequence() {
    tensorlease::SequenceOptions options{
        .shared = Field<bool>(fields_, "shared"),
        .start = !fields_.contains("start") || Field<bool>(fields_, "start")};
    if (const json::value* id = fields_.if_contains("sequence_id")) {
      if (id->is_string()) {
        options.id = Text("sequence_id");
      } else {
        options.id = id->as_int64();
      }
    }
    Keep(OpenedSequence{.sequence = On<Model>().OpenSequence(options), .shared = options.shared});
  }

  void Step() {
    const Sequence sequence = On<OpenedSequence>().sequence;
    if (fields_.contains("lease")) {
      const auto io = std::any_cast<Io>(state_->objects.Get(Text("lease")));
      reply_ = ToJson(sequence.Infer(io, Options()));
    } else {
      InferOn(sequence);
    }
  }

  void Next() {
    const std::optional<tensorlease::Result> part = On<Stream>().Next();
    reply_ = part ? ToJson(*part) : json::object{{"done", true}};
  }

  void Close() {
    const std::any object = state_->objects.Get(Text("on"));
    if (const auto* client = std::any_cast<Client>(&object)) {
      client->Close();
    } else if (const auto* io = std::any_cast<Io>(&object)) {
      io->Release();
    } else if (const auto* opened = std::any_cast<OpenedSequence>(&object);
               opened != nullptr && !opened->shared) {
      opened->sequence.End();
    } else if (const auto* stream = std::any_cast<Stream>(&object)) {
      stream->Cancel();
    } else {
      // A ring is closed by dropping its last handle, and so is a shared sequence.
      state_->objects.Set(Text("on"), Ring{});
    }
  }

  State* state_;
  json::object fields_;
  json::object reply_;
};

}  // namespace
}  // namespace conformance

int main() try {
  std::cin.tie(nullptr);  // Reading would flush std::cout, outside its lock.
  conformance::State state;
  for (std::string line; std::getline(std::cin, line);) {
    conformance::Command command(&state, boost::json::parse(line).as_object());
    std::thread(&conformance::Command::Execute, std::move(command)).detach();
  }
  std::_Exit(0);  // Commands may still be running.
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
