// A stateful model. `running_sum` gives the sum of all that a sequence has sent so far.
#include <tensorlease/tensorlease.h>

#include <iostream>

int main() try {
  const tensorlease::Client client = tensorlease::Connect({.name = "sequence"});
  const tensorlease::Sequence sum = client.GetModel("running_sum").OpenSequence();

  for (int32_t term = 1; term <= 4; ++term) {
    const tensorlease::Tensor input(std::vector{term}, {1});
    const tensorlease::Result result = sum.Infer({{"INPUT0", input}}, {.sequence_end = term == 4});
    std::cout << "sum so far: " << result["OUTPUT0"].Values<int32_t>()[0] << '\n';
  }
} catch (const tensorlease::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
