#include "examples/model.h"

#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

namespace example {
namespace {

class CpuModel final : public Model {
 public:
  explicit CpuModel(const Part& part)
      : size_(part.size), first_(part.first), state_(2 * size_), gradients_(size_) {}

  const char* device() const override { return "CPU"; }
  void* stream() override { return nullptr; }
  int64_t size() const override { return size_; }
  float* weights() override { return state_.data(); }
  float* momentum() override { return state_.data() + size_; }

  std::vector<uint32_t> Bits() override {
    std::vector<uint32_t> bits(state_.size());
    std::memcpy(bits.data(), state_.data(), state_.size() * sizeof(float));
    return bits;
  }

  void ComputeGradients(int64_t batch) override {
    for (int64_t i = 0; i < size_; ++i) gradients_[i] = Gradient(state_[i], first_ + i, batch);
  }

  void Update() override {
    for (int64_t i = 0; i < size_; ++i) Step(state_[i], state_[size_ + i], gradients_[i]);
  }

 private:
  const int64_t size_;
  const int64_t first_;
  std::vector<float> state_;
  std::vector<float> gradients_;
};

}  // namespace

std::unique_ptr<Model> NewModel(const Part& part) {
#ifdef CKPT_EXAMPLE_CUDA
  if (std::unique_ptr<Model> model = NewGpuModel(part)) return model;
#endif
  return std::make_unique<CpuModel>(part);
}

}  // namespace example
