#include "harness.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <thread>

namespace tensorlease::test {

std::string Ask(const std::vector<std::string>& words) {
  std::string question;
  for (const std::string& word : words) {
    question += word + '\t';
  }
  question.back() = '\n';
  if (write(STDIN_FILENO, question.data(), question.size()) < 0) {
    throw std::runtime_error("these cases need their harness: run pytest tests/cpp_client");
  }
  std::string answer;
  for (char next = 0; read(STDIN_FILENO, &next, 1) == 1 && next != '\n';) {
    answer += next;
  }
  return answer;
}

int64_t AskNumber(const std::vector<std::string>& words) {
  return std::stoll(Ask(words));
}

bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) {
      return false;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return true;
}

bool IsGranted(const std::function<void()>& lease) {
  try {
    lease();
    return true;
  } catch (const Error& error) {
    EXPECT_EQ(error.reason(), Reason::kOutOfMemory) << error.what();
    return false;
  }
}

Error Thrown(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  ADD_FAILURE() << "nothing was thrown";
  return Error("nothing was thrown", {});
}

Tensor IntTensor(Ints values, Shape shape) {
  if (shape.empty()) {
    shape = {std::ssize(values)};
  }
  return {std::move(values), std::move(shape)};
}

Tensors Input0(Ints values) {
  return {{"INPUT0", IntTensor(std::move(values))}};
}

Ints Output0(const Result& result) {
  return result["OUTPUT0"].ToVector<int32_t>();
}

pid_t InChild(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    EXPECT_NO_THROW(body());
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  return child;
}

int ExitStatus(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

Gate::Gate() {
  std::string pattern = std::filesystem::temp_directory_path() / "gate-XXXXXX";
  path_ = mkdtemp(pattern.data());
  for (const char* name : {"arrivals", "closed"}) {
    const std::ofstream file(path_ / name);
  }
}

Gate::~Gate() {
  std::filesystem::remove_all(path_);
}

void Gate::AwaitArrival() const {
  EXPECT_TRUE(Eventually([this] { return arrivals() > 0; }));
}

void Gate::Open() const {
  std::filesystem::remove(path_ / "closed");
}

Error Gate::Abandon(const std::function<void(const InferOptions&)>& infer) const {
  std::stop_source stop;
  const std::jthread canceller([&] {
    AwaitArrival();
    stop.request_stop();
  });
  return Thrown([&] { infer({.cancel = stop.get_token(), .parameters = parameters()}); });
}

Model WithClient::Load(const std::string& name) const {
  Ask({"load", name});
  return client_.GetModel(name);
}

}  // namespace tensorlease::test
