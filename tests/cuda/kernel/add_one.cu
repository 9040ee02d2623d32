// The kernel of the model `add_one`. nvcc compiles it on the host that has the GPU.
extern "C" __global__ void add_one(const float* input, float* output, unsigned long long count) {
  const unsigned long long index = blockIdx.x * 1ULL * blockDim.x + threadIdx.x;
  if (index < count) {
    output[index] = input[index] + 1;
  }
}
