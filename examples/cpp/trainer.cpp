// Fits a linear model by SGD with momentum, and takes a snapshot at every step.
//
//   trainer RUN 120    dies after step 120
//   trainer RUN        goes on from there, and ends with the same bits as a job that never died

#include <algorithm>
#include <array>
#include <ckptd/ckptd.hpp>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <sstream>

namespace {

constexpr std::int64_t kSteps = 300;
constexpr std::int64_t kFeatures = 4;
constexpr std::int64_t kProbes = 1000;
constexpr double kRate = 0.01;
constexpr double kMomentum = 0.9;

using Vector = std::array<double, kFeatures>;
constexpr Vector kTruth{1.5, -2.0, 0.5, 3.0};

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}
ckptd::Tensor view(Vector& vector) {
  return ckptd::Tensor::view(vector.data(), ckptd::DType::float64, {kFeatures});
}

void assign(Vector& vector, const ckptd::Tensor& tensor) {
  if (tensor.shape != ckptd::Shape{kFeatures}) throw std::runtime_error("the run holds another model");
  std::ranges::copy(tensor.elements<double>(), vector.begin());
}

class Model {
 public:
  double train_step() {
    Vector input{};
    for (double& x : input) x = std::uniform_real_distribution(-1.0, 1.0)(random_);
    const double error = dot(weights_, input) - dot(kTruth, input);
    for (std::size_t i = 0; i < input.size(); ++i) {
      velocity_[i] = kMomentum * velocity_[i] + error * input[i];
      weights_[i] -= kRate * velocity_[i];
    }
    return error * error;
  }

  // The model's answers along a fixed line of inputs.
  void predict(std::span<double> out) const {
    for (std::size_t i = 0; i < out.size(); ++i)
      out[i] = dot(weights_, {1, static_cast<double>(i) / kProbes, 0, 0});
  }

  // Its tensors are views of the model, which a save copies.
  ckptd::CheckpointData state(std::int64_t step) {
    std::ostringstream out;
    out << random_;
    const std::string text = out.str();
    const auto bytes = std::as_bytes(std::span(text));

    ckptd::CheckpointData data;
    data.tensors["model/weight"] = view(weights_);
    ckptd::OptimizerState& optimizer = data.optimizers["optimizer"];
    optimizer.type = "SGD";
    optimizer.learning_rate = kRate;
    optimizer.step_count = step;
    optimizer.hyper_parameters["momentum"] = kMomentum;
    optimizer.parameters.push_back({0, {{"momentum_buffer", view(velocity_)}}});
    data.generators["rng"] = {"mt19937_64", std::mt19937_64::default_seed, {bytes.begin(), bytes.end()}};
    return data;
  }

  void load(const ckptd::CheckpointData& data) {
    assign(weights_, data.tensors.at("model/weight"));
    assign(velocity_,
           data.optimizers.at("optimizer").parameters.at(0).second.at("momentum_buffer").as_tensor());
    const ckptd::Bytes& bytes = data.generators.at("rng").bytes;
    std::istringstream(std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size())) >> random_;
  }

  [[nodiscard]] const Vector& weights() const { return weights_; }

 private:
  Vector weights_{};
  Vector velocity_{};
  std::mt19937_64 random_;
};

void train(const char* directory, std::int64_t crash_after) {
  Model model;
  ckptd::Checkpointer checkpointer(directory);
  std::int64_t step = 0;
  if (const auto restored = checkpointer.restore()) {
    model.load(ckptd::CheckpointData::from(*restored));
    step = restored->step;
    std::printf("resumed after step %lld\n", static_cast<long long>(step));
  }

  while (++step <= kSteps) {
    ckptd::SaveOptions options;
    options.metrics["loss"] = model.train_step();

    // The predictions are computed straight into the ring, so they are never copied. When no slot is free,
    // this step goes without a snapshot.
    if (auto loan = checkpointer.loan((kProbes + 2 * kFeatures) * sizeof(double))) {
      ckptd::CheckpointData data = model.state(step);
      data.tensors["predictions"] = loan->tensor(ckptd::DType::float64, {kProbes});
      model.predict(data.tensors["predictions"].elements<double>());
      std::move(*loan).publish(step, data.tree(), options);
    }
    if (step == crash_after) std::_Exit(EXIT_FAILURE);
  }

  const ckptd::RunOutput output = checkpointer.finish(kSteps, model.state(kSteps).tree());
  std::printf("finished in %s\nweights", output.checkpoint_path.c_str());
  for (const double weight : model.weights()) std::printf(" %.17g", weight);
  std::printf("\n");
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) {
    std::fprintf(stderr, "usage: %s RUN [STEP_TO_DIE_AFTER]\n", argv[0]);
    return 2;
  }
  try {
    train(argv[1], argc == 3 ? std::stoll(argv[2]) : 0);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "trainer: %s\n", error.what());
    return 1;
  }
}
