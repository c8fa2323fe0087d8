// Device memory, through the fake driver.

#include <algorithm>

#include "ckptd/checkpointer.hpp"
#include "common/tree.hpp"
#include "tests/cpp/fake_cuda.hpp"
#include "tests/cpp/support.hpp"

namespace ckptd::test {
namespace {

struct Gpu : Daemon {
  Gpu() { fake_cuda::switches() = {}; }
};

Tensor on_device(int device, const Bytes& content) {
  Tensor tensor = Tensor::view(fake_cuda::allocate(device, content), DType::uint8, {std::ssize(content)});
  tensor.memory = Memory::cuda;
  tensor.device = "cuda:" + std::to_string(device);
  return tensor;
}

Bytes host_bytes(const Value& value) {
  const auto bytes = bytes_of(value.as_tensor());
  return {bytes.begin(), bytes.end()};
}

}  // namespace

TEST_CASE_METHOD(Gpu, "Tensors on two devices come back in place, pinned or not", "[cuda]") {
  const bool refuse = GENERATE(false, true);
  const bool from_disk = GENERATE(false, true);
  fake_cuda::switches().refuse_pinning = refuse;
  Random random(1);
  const std::array contents{random_bytes(random, 5'000'001), random_bytes(random, 77)};
  Tensor empty = Tensor::view(nullptr, DType::float32, {0});
  empty.memory = Memory::cuda;

  Checkpointer checkpointer(run);
  checkpointer
      .save(1, List{on_device(0, contents[0]), on_device(1, contents[1]), empty, random_weights(random, 5)})
      .wait();
  CHECK((fake_cuda::pinned_ranges() == 0) == refuse);

  const std::array targets{on_device(1, Bytes(contents[0].size())), on_device(0, Bytes(contents[1].size()))};
  Value into = List{targets[0], targets[1], empty, random_weights(random, 5)};
  from_disk ? load(run, into) : checkpointer.restore(into).value();
  CHECK((fake_cuda::peek(targets[0].data) == contents[0]));
  CHECK((fake_cuda::peek(targets[1].data) == contents[1]));

  const Value on_host = load(run).state.as_list()[1];
  CHECK((host_bytes(on_host) == contents[1]));
  CHECK(on_host.as_tensor().device == "cuda:1");

  checkpointer.close();
  CHECK(fake_cuda::pinned_ranges() == 0);
  CHECK(fake_cuda::contexts_on_this_thread() == 0);
}

TEST_CASE_METHOD(Gpu, "Saves and restores wait for the kernels that are queued", "[cuda]") {
  const Tensor tensor = on_device(1, Bytes(100));
  Value state = List{tensor, 0};
  Checkpointer checkpointer(run);
  fake_cuda::launch_fill(tensor.data, std::byte{7});
  checkpointer.save(1, state);
  fake_cuda::launch_fill(tensor.data, std::byte{9});
  checkpointer.restore(state);
  CHECK((fake_cuda::peek(tensor.data) == Bytes(100, std::byte{7})));
}

TEST_CASE_METHOD(Gpu, "Device views with gaps are saved, and filled without harm to what lies between",
                 "[cuda]") {
  const auto views = [](const Tensor& whole) {
    List list;
    for (const auto& [start, stride] : {std::pair{0, 3}, std::pair{7, -3}}) {
      Tensor view = whole;
      view.data = static_cast<std::byte*>(whole.data) + start;
      view.shape = {3};
      view.strides = {stride};
      list.emplace_back(view);
    }
    return list;
  };
  Checkpointer checkpointer(run);
  checkpointer.save(1, views(on_device(0, to_bytes("abcdefghi"))));
  CHECK((host_bytes(checkpointer.restore().value().state.as_list()[1]) == to_bytes("heb")));

  const Tensor target = on_device(0, to_bytes("........."));
  Value into = views(target);
  checkpointer.restore(into);
  CHECK(std::string(as_text(fake_cuda::peek(target.data))) == "ab.de.gh.");
}

TEST_CASE_METHOD(Gpu, "A failed copy is an error that keeps the last snapshot", "[cuda]") {
  const Tensor tensor = on_device(0, Bytes(100));
  Checkpointer checkpointer(run);
  checkpointer.save(1, tensor);
  fake_cuda::switches().fail_copies = true;
  CHECK_FAILS(checkpointer.save(2, tensor), io, "a fake failure");
  CHECK(checkpointer.restore().value().step == 1);

  fake_cuda::switches().fail_copies = false;
  Tensor mislabelled = Tensor::zeros(DType::uint8, {1});
  mislabelled.memory = Memory::cuda;
  CHECK_FAILS(checkpointer.save(2, mislabelled), io, "device");
  CHECK(checkpointer.save(2, tensor).wait().step == 2);
  CHECK(fake_cuda::contexts_on_this_thread() == 0);
}

}  // namespace ckptd::test
