// A camera loop with a ring: each frame is captured while the one before it is inferred.
// `image_sum` takes a batch of UINT8 images and gives the sum of each.
#include <tensorlease/tensorlease.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <span>
#include <utility>

namespace {

constexpr int kFrames = 10;

// Stands for a decoder, which writes straight into shared memory.
void Capture(int frame, std::span<uint8_t> pixels) {
  std::ranges::fill(pixels, frame);
}

void Show(const tensorlease::Result& result) {
  std::cout << "frame " << result.id << ": " << result["SUM"].Values<int64_t>()[0] << '\n';
}

}  // namespace

int main() try {
  const tensorlease::Client client = tensorlease::Connect({.name = "camera"});
  const tensorlease::Ring ring =
      client.GetModel("image_sum").LeaseRing(2, {.shapes = {{"IMAGES", {1, 1080, 1920, 3}}}});

  tensorlease::Future previous;
  for (int frame = 0; frame < kFrames; ++frame) {
    const tensorlease::Io slot = ring.Acquire(std::chrono::minutes(1));
    Capture(frame, slot["IMAGES"].MutableValues<uint8_t>());
    tensorlease::Future current = slot.InferAsync({.id = std::to_string(frame)});
    if (previous) {
      Show(previous.Get());
    }
    previous = std::move(current);
  }
  Show(previous.Get());
} catch (const tensorlease::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
