// The two ways to run a model. `simple` takes two INT32 [1, 16] and gives their sum and difference.
#include <tensorlease/tensorlease.h>

#include <algorithm>
#include <iostream>

int main() try {
  const tensorlease::Client client = tensorlease::Connect({.name = "basic"});
  const tensorlease::Model model = client.GetModel("simple");

  // Simplest: tensors in, tensors out.
  const std::vector<int32_t> sevens(16, 7);
  const tensorlease::Tensor input(sevens, {1, 16});
  const tensorlease::Result result = model.Infer({{"INPUT0", input}, {"INPUT1", input}});
  std::cout << "7 + 7 = " << result["OUTPUT0"].Values<int32_t>()[0] << '\n';

  // Fastest: write the inputs where Triton reads them.
  const tensorlease::Io io = model.Lease();
  std::ranges::fill(io["INPUT0"].MutableValues<int32_t>(), 5);
  std::ranges::fill(io["INPUT1"].MutableValues<int32_t>(), 3);
  std::cout << "5 - 3 = " << io.Infer()["OUTPUT1"].Values<int32_t>()[0] << '\n';
} catch (const tensorlease::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
