// The benchmark's C++ contenders. ../README.md says how such a program is driven.
#include <tensorlease/tensorlease.h>

#include <chrono>
#include <cstring>
#include <iostream>
#include <map>
#include <stdexcept>
#include <vector>

#include "contender.h"

namespace bench {
namespace {

using Clock = std::chrono::steady_clock;
using Contender = Request (*)(const Addresses&, size_t);

Request Library(const Addresses& addresses, size_t size) {
  const tensorlease::Io io = tensorlease::Connect({.socket = addresses.socket})
                                 .GetModel("probe")
                                 .Lease({.shapes = {{"DATA", {static_cast<int64_t>(size)}}}});
  return [io, size](uint8_t value) {
    const tensorlease::Tensor input = io["DATA"];
    std::memset(input.MutableValues<uint8_t>().data(), value, size);
    return io.Infer()["SUM"].Values<int64_t>()[0];
  };
}

// Makes at least one request, and returns the nanoseconds that each took.
std::vector<int64_t> TakeTurn(const Request& request, size_t size, Clock::duration length) {
  static uint8_t value = 0;
  std::vector<int64_t> times;
  for (const auto end = Clock::now() + length; times.empty() || Clock::now() < end;) {
    value = (value % 255) + 1;
    const auto start = Clock::now();
    const int64_t answer = request(value);
    times.push_back(std::chrono::nanoseconds(Clock::now() - start).count());
    if (answer != static_cast<int64_t>(size) + (int64_t{3} * value)) {
      throw std::runtime_error(std::to_string(size) + " bytes of " + std::to_string(value) +
                               " were answered with " + std::to_string(answer));
    }
  }
  return times;
}

void TakeTurns(Contender contender, const Addresses& addresses) {
  Request request;
  size_t last_size = 0;
  size_t size = 0;
  for (int64_t micros = 0; std::cin >> size >> micros; last_size = size) {
    if (size != last_size) {
      request = nullptr;
      request = contender(addresses, size);
    }
    for (const int64_t time : TakeTurn(request, size, std::chrono::microseconds(micros))) {
      std::cout << time << ' ';
    }
    std::cout << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace bench

int main(int count, char** words) try {
  const std::map<std::string, bench::Contender> contenders = {{"lease", bench::Library},
                                                              {"stubs", bench::GeneratedStubs},
                                                              {"direct", bench::DirectGrpc},
                                                              {"http", bench::BareHttp},
                                                              {"relay", bench::BareRelay}};
  if (count != 5 || !contenders.contains(words[1])) {
    std::cerr << "usage: cpp lease|stubs|direct|http|relay SOCKET TRITON_GRPC TRITON_HTTP\n";
    return 2;
  }
  bench::TakeTurns(contenders.at(words[1]), {words[2], words[3], words[4]});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
