#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <vector>

#include "examples/model.h"

namespace example {
namespace {

constexpr int64_t kThreads = 256;

__global__ void GradientKernel(const float* weights, float* gradients, int64_t size, int64_t first,
                               int64_t batch) {
  const int64_t i = blockIdx.x * kThreads + threadIdx.x;
  if (i < size) gradients[i] = Gradient(weights[i], first + i, batch);
}

__global__ void StepKernel(float* weights, float* momentum, const float* gradients, int64_t size) {
  const int64_t i = blockIdx.x * kThreads + threadIdx.x;
  if (i < size) Step(weights[i], momentum[i], gradients[i]);
}

void Check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

class GpuModel final : public Model {
 public:
  explicit GpuModel(const Part& part)
      : size_(part.size), first_(part.first), groups_((size_ + kThreads - 1) / kThreads) {
    Check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    Check(cudaMalloc(&memory_, 3 * size_ * sizeof(float)));
    Check(cudaMemsetAsync(memory_, 0, 3 * size_ * sizeof(float), stream_));
  }
  ~GpuModel() override {
    cudaFree(memory_);
    cudaStreamDestroy(stream_);
  }

  const char* device() const override { return "GPU"; }
  void* stream() override { return stream_; }
  int64_t size() const override { return size_; }
  float* weights() override { return static_cast<float*>(memory_); }
  float* momentum() override { return weights() + size_; }

  std::vector<uint32_t> Bits() override {
    std::vector<uint32_t> bits(2 * size_);
    Check(cudaStreamSynchronize(stream_));
    Check(cudaMemcpy(bits.data(), memory_, bits.size() * sizeof(float), cudaMemcpyDeviceToHost));
    return bits;
  }

  void ComputeGradients(int64_t batch) override {
    GradientKernel<<<groups_, kThreads, 0, stream_>>>(weights(), gradients(), size_, first_, batch);
  }

  void Update() override {
    StepKernel<<<groups_, kThreads, 0, stream_>>>(weights(), momentum(), gradients(), size_);
  }

 private:
  float* gradients() { return momentum() + size_; }

  const int64_t size_;
  const int64_t first_;
  const unsigned groups_;
  cudaStream_t stream_ = nullptr;
  void* memory_ = nullptr;
};

}  // namespace

std::unique_ptr<Model> NewGpuModel(const Part& part) {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) return nullptr;
  Check(cudaSetDevice(part.rank % count));
  return std::make_unique<GpuModel>(part);
}

}  // namespace example
