// The C++ side of tests/libclient/test_interop.py. It uses the shared library's public API alone.

#include <algorithm>
#include <iostream>

#include "ckptd/ckptd.hpp"

namespace {

using namespace ckptd;

// Holds first, first + 1 and so on.
Tensor counting(Shape shape, float first) {
  Tensor tensor = Tensor::zeros(DType::float32, std::move(shape));
  std::ranges::generate(tensor.elements<float>(), [&first] { return first++; });
  return tensor;
}

// A Linear(3, 2) after five steps of AdamW.
CheckpointData example() {
  CheckpointData data;
  data.tensors = {{"model/weight", counting({2, 3}, 0)}, {"model/bias", counting({2}, 10)}};
  data.optimizers["optimizer"] = {
      .type = "AdamW",
      .learning_rate = 0.25,
      .step_count = 5,
      .hyper_parameters = {{"betas", List{0.5, 0.75}}, {"eps", 1e-6}, {"weight_decay", 0.125}},
      .parameters = {{0, {{"exp_avg", counting({2, 3}, 20)}, {"exp_avg_sq", counting({2, 3}, 30)}}},
                     {1, {{"exp_avg", counting({2}, 40)}, {"exp_avg_sq", counting({2}, 50)}}}}};
  data.custom["loader"] = {std::byte{0}, std::byte{255}};
  data.metadata = {.step = 5, .loss = 0.5, .model_description = "linear", .user = {{"writer", "C++"}}};
  return data;
}

std::string hex(std::span<const std::byte> bytes) {
  std::string text;
  for (const std::byte byte : bytes) {
    for (const int shift : {4, 0}) text += "0123456789abcdef"[std::to_integer<int>(byte >> shift) & 15];
  }
  return text;
}

std::string describe(const Tensor& tensor) {
  return std::string(dtype_name(tensor.dtype)) + ' ' +
         hex({static_cast<const std::byte*>(tensor.data), tensor.size_bytes()});
}

template <class... Fields>
void line(const Fields&... fields) {
  ((std::cout << fields << ' '), ...) << '\n';
}

void print(const CheckpointData& data) {
  for (const auto& [path, tensor] : data.tensors) line("tensor", path, describe(tensor));
  for (const auto& [path, optimizer] : data.optimizers) {
    line("optimizer", path, optimizer.type, optimizer.learning_rate, optimizer.step_count,
         optimizer.hyper_parameters.at("weight_decay").as_real());
    for (const auto& [key, values] : optimizer.parameters)
      line("moment", key.as_int(), describe(values.at("exp_avg").as_tensor()));
  }
  for (const auto& [path, generator] : data.generators)
    line("generator", path, generator.type, generator.seed, hex(generator.bytes));
  for (const auto& [path, bytes] : data.custom) line("custom", path, hex(bytes));
  for (const auto& [name, text] : data.metadata.user) line("user", name, text);
  line("metadata", data.metadata.step, data.metadata.loss.value(), data.metadata.checksum);
}

void write(const CheckpointData& data, const std::string& directory) {
  Checkpointer checkpointer(directory);
  data.save(checkpointer, true);
  checkpointer.close();
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() == 2 && words[0] == "write") {
    write(example(), words[1]);
  } else if (words.size() == 2 && words[0] == "print") {
    print(CheckpointData::from(load(words[1])));
  } else if (words.size() == 3 && words[0] == "copy") {
    write(CheckpointData::from(load(words[1])), words[2]);
  } else {
    std::cerr << "usage: ckptd_interop write RUN | print RUN | copy FROM TO\n";
    return 2;
  }
}
