// Vector kernels, the codec, strides, messages and slots.

#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/ipc/channel.hpp"
#include "common/ipc/slot.hpp"
#include "common/state/dtype.hpp"
#include "common/state/simd.hpp"
#include "store/chunks/codec.hpp"
#include "store/format/manifest.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {
namespace {

std::uint64_t lane_at(const std::byte* bytes, std::size_t width, std::size_t index) {
  std::uint64_t lane = 0;
  std::memcpy(&lane, bytes + index * width, width);
  return lane;
}

// Each lane's top byte takes few values.
Bytes compressible(Random& random, std::size_t width, std::size_t lanes) {
  Bytes bytes = random_bytes(random, width * lanes);
  for (std::size_t at = width - 1; at < bytes.size(); at += width) bytes[at] &= std::byte{3};
  return bytes;
}

struct Wire {
  static std::pair<Fd, Fd> connect() {
    std::array<int, 2> ends{};
    REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
    return {Fd(ends[0]), Fd(ends[1])};
  }
  void write(std::string_view bytes) const {
    REQUIRE(::write(ends.first.get(), bytes.data(), bytes.size()) == std::ssize(bytes));
  }

  std::pair<Fd, Fd> ends = connect();
  Channel sender{ends.first.get()};
  Channel receiver{ends.second.get()};
};

std::string frame_of(protocol::Body body) {
  Wire wire;
  wire.sender.enqueue({7, std::move(body), {}});
  wire.sender.flush();
  std::string bytes(4096, 0);
  bytes.resize(static_cast<std::size_t>(::read(wire.ends.second.get(), bytes.data(), bytes.size())));
  return bytes;
}

std::shared_ptr<Slot> ready_slot(std::uint64_t sequence) {
  auto slot = Slot::create(1, kBlockBytes);
  REQUIRE(slot->exchange({.phase = Phase::empty}, {.phase = Phase::ready, .sequence = sequence}));
  return slot;
}

}  // namespace

TEST_CASE("The vector kernels match their definitions at any size and alignment", "[simd]") {
  const std::size_t width = GENERATE(1, 2, 4, 8);
  Random random(width);
  for (const std::size_t lanes : {0, 1, 3, 15, 16, 17, 63, 64, 65, 129, 1021}) {
    CAPTURE(width, lanes);
    const std::size_t size = width * lanes;
    const Bytes data_memory = random_bytes(random, size + 1);
    const Bytes base = random_bytes(random, size);
    const auto data = std::span(data_memory).subspan(1);
    // Outputs lie between guard bytes.
    const Bytes blank = random_bytes(random, size + 131);
    const auto holding = [&](std::span<const std::byte> content) {
      Bytes memory = blank;
      std::ranges::copy(content, memory.begin() + 3);
      return memory;
    };

    Bytes planes(size);
    Bytes zigzag(size);
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      const std::uint64_t change = lane_at(data.data(), width, lane) - lane_at(base.data(), width, lane);
      const std::uint64_t folded = (change << 1) ^ (0 - ((change >> (8 * width - 1)) & 1));
      std::memcpy(&zigzag[lane * width], &folded, width);
      for (std::size_t p = 0; p < width; ++p) planes[p * lanes + lane] = data[lane * width + p];
    }

    Bytes out = blank;
    simd::split_planes(width, data, &out[3]);
    CHECK((out == holding(planes)));
    std::vector<const std::byte*> starts;
    for (std::size_t p = 0; p < width; ++p) starts.push_back(planes.data() + p * lanes);
    simd::merge_planes(width, starts.data(), {&out[3], size});
    CHECK((out == holding(data)));

    simd::subtract(width, data, base.data(), &out[3]);
    CHECK((out == holding(zigzag)));
    simd::add(width, {&out[3], size}, base.data());
    CHECK((out == holding(data)));

    out = blank;
    simd::stream_copy(&out[3], data.data(), size);
    simd::stream_fence();
    CHECK((out == holding(data)));
  }
}

TEST_CASE("A value that is not finite is found at any position", "[simd]") {
  struct Bits {
    DType dtype;
    std::uint64_t largest;
    std::uint64_t nonfinite;
  };
  for (const auto& [dtype, largest, nonfinite] :
       {Bits{DType::float16, 0x7bff, 0xfc00}, Bits{DType::bfloat16, 0x7f7f, 0x7fc0},
        Bits{DType::float32, 0x7f7fffff, 0x7f800000}, Bits{DType::complex64, 0xff7fffff, 0xffc00000},
        Bits{DType::float64, 0x7fefffffffffffff, 0x7ff0000000000001}, Bits{DType::float8_e4m3fn, 0x7e, 0xff},
        Bits{DType::float8_e5m2, 0x7b, 0x7c}, Bits{DType::float8_e4m3fnuz, 0xff, 0x80}}) {
    INFO(dtype_name(dtype));
    const std::size_t width = traits_of(dtype).lane_bytes;
    Bytes finite(134 * width);
    for (std::size_t at = 0; at < finite.size(); at += width) std::memcpy(&finite[at], &largest, width);
    CHECK_FALSE(simd::has_nonfinite(dtype, finite));
    for (std::size_t at = 0; at < finite.size(); at += width) {
      Bytes ruined = finite;
      std::memcpy(&ruined[at], &nonfinite, width);
      REQUIRE(simd::has_nonfinite(dtype, ruined));
    }
  }
  CHECK_FALSE(simd::has_nonfinite(DType::int32, Bytes(64, std::byte{0xff})));
}

TEST_CASE("The codec shrinks chunks and differences, and gives them back", "[codec]") {
  const std::size_t width = GENERATE(1, 2, 4, 8);
  Random random(width);
  Codec codec;
  for (const std::size_t lanes :
       {std::size_t{1021}, std::size_t{40'001}, kChunkBytes / width - 1, kChunkBytes / width}) {
    CAPTURE(width, lanes);
    const Bytes base = compressible(random, width, lanes);
    Bytes data = base;
    for (std::size_t lane = 0; lane < lanes; lane += 29) data[lane * width] ^= std::byte{1};

    std::vector<std::size_t> sizes;
    for (const std::byte* against : {static_cast<const std::byte*>(nullptr), base.data()}) {
      const auto coded = codec.encode(width, data, against);
      REQUIRE(coded);
      sizes.push_back(coded->size());
      Bytes out(data.size());
      Codec().decode(*coded, against, out);
      CHECK((out == data));
    }
    CHECK(sizes[0] < data.size());
    CHECK(sizes[1] < sizes[0] / 2);
    CHECK_FALSE(codec.encode(width, random_bytes(random, data.size()), nullptr));
  }
  CHECK_FALSE(codec.encode(width, Bytes(width), nullptr));
}

TEST_CASE("The codec refuses what does not fill its chunk exactly", "[codec]") {
  Random random(1);
  Codec codec;
  const auto view = *codec.encode(4, compressible(random, 4, 500), nullptr);
  const Bytes coded(view.begin(), view.end());
  const auto refuses = [&codec](std::span<const std::byte> input, std::size_t size = 2000) {
    Bytes out(size);
    return thrown_by([&] { codec.decode(input, nullptr, out); }).code == ErrorCode::corrupt;
  };

  REQUIRE_FALSE(refuses(coded));
  for (std::size_t size = 0; size < coded.size(); ++size) REQUIRE(refuses(std::span(coded).first(size)));
  for (const std::size_t size : {std::size_t{1996}, std::size_t{2001}, std::size_t{2004}, 2 * kChunkBytes})
    CHECK(refuses(coded, size));
  Bytes longer = coded;
  longer.emplace_back();
  CHECK(refuses(longer));
  // Flips within the planes are left to the chunk's checksum.
  constexpr std::size_t kHeaderBits = 8 * (1 + 4 * 4);
  for (std::size_t bit = 0; bit < kHeaderBits; ++bit) {
    Bytes flipped = coded;
    flipped[bit / 8] ^= std::byte{1} << (bit % 8);
    REQUIRE(refuses(flipped));
  }
}

TEST_CASE("Permuted, sliced and reversed views are gathered and scattered in any pieces", "[strides]") {
  Random random(1);
  for (int round = 0; round < 300; ++round) {
    CAPTURE(round);
    const DType dtype =
        std::array{DType::uint8, DType::int16, DType::float32, DType::complex128}[random() % 4];
    const auto width = static_cast<std::int64_t>(dtype_size(dtype));
    Tensor view = Tensor::view(nullptr, dtype, Shape(3));
    view.strides.resize(3);
    DimOrder order{0, 1, 2};
    std::ranges::shuffle(order, random);
    std::int64_t extent = width;
    std::int64_t origin = 0;
    for (const std::uint8_t dim : order) {
      view.shape[dim] = static_cast<std::int64_t>(1 + random() % 4);
      const std::int64_t stride = random() % 3 == 0 ? 2 * extent : extent;
      view.strides[dim] = random() % 4 == 0 ? -stride : stride;
      if (view.strides[dim] < 0) origin += stride * (view.shape[dim] - 1);
      extent = stride * view.shape[dim];
    }
    CHECK_FALSE(overlaps_itself(view));

    const Bytes memory = random_bytes(random, static_cast<std::size_t>(extent));
    Bytes expected;
    Bytes expected_memory(memory.size());
    for (std::int64_t i = 0; i < view.shape[0] * view.shape[1] * view.shape[2]; ++i) {
      const std::int64_t at = origin + i / (view.shape[1] * view.shape[2]) * view.strides[0] +
                              i / view.shape[2] % view.shape[1] * view.strides[1] +
                              i % view.shape[2] * view.strides[2];
      expected.insert(expected.end(), memory.begin() + at, memory.begin() + at + width);
      std::copy_n(memory.begin() + at, width, expected_memory.begin() + at);
    }

    const Strided strided(view, {});
    Bytes gathered(expected.size());
    Bytes scattered(memory.size());
    for (std::size_t at = 0, size = 0; at < expected.size(); at += size) {
      size = std::min<std::size_t>(1 + random() % 40, expected.size() - at);
      strided.gather(memory.data() + origin, at, {&gathered[at], size});
      strided.scatter(scattered.data() + origin, at, {&expected[at], size});
    }
    REQUIRE((gathered == expected));
    REQUIRE((scattered == expected_memory));
    REQUIRE(strided.lowest() == -origin);
  }
}

TEST_CASE("Dense layouts keep their order, and impossible shapes are refused", "[strides]") {
  Tensor tensor = Tensor::view(nullptr, DType::float32, {2, 3, 4, 5});
  tensor.strides = {240, 4, 60, 12};
  CHECK(memory_order(tensor) == DimOrder{0, 2, 3, 1});
  CHECK(dense_strides(tensor.dtype, tensor.shape, {0, 2, 3, 1}) == tensor.strides);
  tensor.strides[0] = 0;
  CHECK(memory_order(tensor).empty());
  CHECK(overlaps_itself(tensor));

  CHECK_FAILS(checked_size_bytes(DType::int8, Shape{2, -1}), invalid_argument, "negative");
  CHECK_FAILS(checked_size_bytes(DType::int8, Shape{INT64_MAX, INT64_MAX, 0}), invalid_argument, "limit");
  CHECK_FAILS(checked_size_bytes(DType::int8, Shape(65, 1)), invalid_argument, "dimensions");
}

TEST_CASE("Descriptors stay with their message", "[channel]") {
  Wire wire;
  protocol::Message second{2, protocol::Persist{}, {}};
  second.fds.emplace_back(::open("/dev/null", O_RDONLY));
  wire.sender.enqueue({1, protocol::Reserve{{99}}, {}});
  wire.sender.enqueue(std::move(second));
  REQUIRE(wire.sender.flush());
  const auto first = wire.receiver.receive().value();
  CHECK(std::get<protocol::Reserve>(first.body).demand.slot_bytes == 99);
  CHECK(first.fds.empty());
  CHECK(wire.receiver.receive().value().fds.size() == 1);
}

TEST_CASE("A message arrives whole or not at all", "[channel][format]") {
  const std::string frame = frame_of(protocol::Damaged{{"one", "two"}});
  constexpr std::size_t kHeaderBytes = 16;

  SECTION("byte by byte") {
    Wire wire;
    for (const char byte : frame) {
      REQUIRE_FALSE(wire.receiver.receive());
      wire.write({&byte, 1});
    }
    CHECK(std::get<protocol::Damaged>(wire.receiver.receive().value().body).packs.at(1) == "two");
  }
  SECTION("cut short") {
    for (std::size_t size = 0; size < frame.size(); ++size) {
      Wire wire;
      wire.write(frame.substr(0, size));
      wire.ends.first.reset();
      REQUIRE_THROWS_AS(wire.receiver.receive(), Disconnected);
    }
    const std::string body = frame.substr(kHeaderBytes);
    for (std::size_t size = 0; size < body.size(); ++size)
      REQUIRE_THROWS_AS(decode<protocol::Message>(body.substr(0, size)), CorruptCheckpoint);
  }
  SECTION("with a flipped header") {
    for (std::size_t bit = 0; bit < 8 * kHeaderBytes; ++bit) {
      std::string flipped = frame;
      flipped[bit / 8] = static_cast<char>(flipped[bit / 8] ^ (1 << (bit % 8)));
      Wire wire;
      wire.write(flipped);
      wire.ends.first.reset();
      REQUIRE(thrown_by([&] { wire.receiver.receive(); }).code == ErrorCode::daemon);
    }
  }
  SECTION("of an unknown kind") {
    Wire wire;
    wire.write(std::string(frame).replace(kHeaderBytes + 1, 1, "\x7f"));
    CHECK_FAILS(wire.receiver.receive(), daemon, "unknown kind");
  }
}

TEST_CASE("A snapshot's terms only ever rise", "[slot]") {
  const auto slot = ready_slot(5);
  const auto commit = [&slot] {
    slot->update([](SlotState& state) {
      state.owed = false;
      return state.durable = true;
    });
  };
  CHECK_FALSE(slot->owe(4, Cause::demanded));
  CHECK_FALSE(slot->state().owed);
  CHECK(slot->owe(5, Cause::timed));
  CHECK(slot->state().busy());

  commit();
  slot->owe(5, Cause::trainer_died);
  CHECK_FALSE(slot->state().owed);
  slot->owe(5, Cause::demanded);
  CHECK(slot->state().owed);

  commit();
  slot->owe(5, Cause::before_trouble, true);
  const SlotState state = slot->state();
  CHECK((state.owed && state.protect && state.cause == Cause::demanded));
}

TEST_CASE("A slot that is overwritten or discarded holds no snapshot", "[slot]") {
  const auto slot = ready_slot(5);
  const Segments pool{Segment::create(1, kBlockBytes)};
  const auto describe = [&](std::uint64_t slot_offset, const ChunkRef& chunk) {
    const Description description{"", {{"w", DType::int8, {64}, {}, slot_offset}}, {}, "null"};
    slot->describe({.data_bytes = 64}, encode(description), {{pool[0]}, {chunk}});
  };
  using Place = ChunkRef::Place;
  describe(0, {kBlockBytes - 64, 64, 0, Place::block});
  CHECK(slot->snapshot(pool).chunks.bytes_of(0).data() == &pool[0]->payload()[kBlockBytes - 64]);
  CHECK_FAILS(slot->snapshot({}), corrupt, "memory is gone");
  describe(1, {0, 64, 0, Place::block});
  CHECK_FAILS(slot->snapshot(pool), corrupt, "overwritten");
  for (const ChunkRef& chunk :
       {ChunkRef{kBlockBytes - 63, 64, 0, Place::block}, ChunkRef{0, 63, 0, Place::block},
        ChunkRef{0, 64, 1, Place::block}, ChunkRef{0, 64, 0, Place::none},
        ChunkRef{0, 64, 0, Place::borrowed, ChunkRef::Known::finite}}) {
    describe(0, chunk);
    CHECK_FAILS(slot->snapshot(pool), corrupt, "its table");
  }
  slot->memory().discard_pages();
  CHECK(slot->state().phase == Phase::retired);
}

}  // namespace ckptd::test
