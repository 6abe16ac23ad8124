// The example's model: weights that SGD with momentum pulls towards noisy targets.
#ifndef CKPTD_EXAMPLES_MODEL_H_
#define CKPTD_EXAMPLES_MODEL_H_

#include <cstdint>
#include <memory>
#include <vector>

namespace example {

class Model {
 public:
  virtual ~Model() = default;

  virtual const char* device() const = 0;
  virtual void* stream() = 0;  // Where its work is queued. Null on the CPU.

  // Two arrays of size() floats.
  virtual int64_t size() const = 0;
  virtual float* weights() = 0;
  virtual float* momentum() = 0;
  // Both, copied to the host.
  virtual std::vector<uint32_t> Bits() = 0;

  virtual void ComputeGradients(int64_t batch) = 0;
  virtual void Update() = 0;
};

// The weights from `first` on of a larger model, which one rank trains.
struct Part {
  int64_t size;
  int64_t first = 0;
  int rank = 0;
};

// On a GPU, if this build and this machine have one. Use it from the thread that made it.
std::unique_ptr<Model> NewModel(const Part& part);
// Null if there is none.
std::unique_ptr<Model> NewGpuModel(const Part& part);

#ifdef __CUDACC__
#define EXAMPLE_ANYWHERE __host__ __device__
#else
#define EXAMPLE_ANYWHERE
#endif

EXAMPLE_ANYWHERE inline float Gradient(float weight, int64_t index, int64_t batch) {
  const auto noise = static_cast<uint32_t>(index * 2654435761 + batch * 40503) * 2246822519U;
  return weight - static_cast<float>(index % 1000) - static_cast<float>(noise >> 16) / 65536;
}

EXAMPLE_ANYWHERE inline void Step(float& weight, float& momentum, float gradient) {
  momentum = 0.9F * momentum + gradient;
  weight -= 0.01F * momentum;
}

}  // namespace example

#endif  // CKPTD_EXAMPLES_MODEL_H_
