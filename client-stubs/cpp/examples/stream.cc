// A decoupled model. `repeat` answers COUNT times.
#include <tensorlease/tensorlease.h>

#include <iostream>

int main() try {
  const tensorlease::Client client = tensorlease::Connect({.name = "stream"});
  const tensorlease::Model model = client.GetModel("repeat");

  const tensorlease::Tensor count(std::vector<int32_t>{3}, {1});
  for (const tensorlease::Result& part : model.InferStream({{"COUNT", count}})) {
    std::cout << "part " << part["INDEX"].Values<int32_t>()[0] << '\n';
  }
} catch (const tensorlease::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
