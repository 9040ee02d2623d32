// Two models in a row: the second reads the first one's output where Triton wrote it.
// `detector` gives COUNT boxes, and `box_sums` the sum of each.
#include <tensorlease/tensorlease.h>

#include <iostream>

int main() try {
  const tensorlease::Client client = tensorlease::Connect({.name = "pipeline"});
  const tensorlease::Model box_sums = client.GetModel("box_sums");
  // With a bound on the boxes, they get room in the lease and are never copied.
  const tensorlease::Io detect =
      client.GetModel("detector").Lease({.shapes = {{"BOXES", {100, 4}}}, .outputs = {"BOXES"}});

  for (const int32_t count : {1, 3}) {
    detect["COUNT"].MutableValues<int32_t>()[0] = count;
    const tensorlease::Tensor boxes = detect.Infer()["BOXES"];
    std::cout << "sums:";
    for (const float sum : box_sums.Infer({{"BOXES", boxes}})["SUMS"].Values<float>()) {
      std::cout << ' ' << sum;
    }
    std::cout << '\n';
  }
} catch (const tensorlease::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
