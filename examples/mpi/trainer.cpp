// Each MPI rank trains its share of a vector, on nodes that share no disk and keep each other's snapshots.
//
//   mpiexec -n 3 trainer RUN 120    dies after step 120
//   mpiexec -n 2 trainer RUN        goes on from there, even if one node has gone with its disk

#include <mpi.h>

#include <bit>
#include <ckptd/ckptd.hpp>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

namespace {

constexpr std::int64_t kSteps = 200;
constexpr std::int64_t kWeights = 30000;

// Starts an MPI operation, and returns what tells ckptd whether it has ended.
template <class Start>
std::function<bool()> started(Start start) {
  const auto request = std::make_shared<MPI_Request>();
  start(request.get());
  return [request] {
    int is_done = 0;
    MPI_Test(request.get(), &is_done, MPI_STATUS_IGNORE);
    return is_done != 0;
  };
}

// ckptd gets a communicator of its own, so that its calls cannot mix with the job's.
ckptd::Options options_over(MPI_Comm comm, int rank, int size) {
  ckptd::Options options;
  options.config = "peers.copies = 1\nstorage.shared = false\npolicy.every = 50";
  options.rank = rank;
  options.world_size = size;
  options.all_reduce_max = [comm](std::span<std::int64_t> values) {
    return started([&](MPI_Request* request) {
      MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_INT64_T, MPI_MAX, comm,
                     request);
    });
  };
  options.transport.send = [comm](std::uint32_t to, int tag, std::span<const std::byte> bytes) {
    return started([&](MPI_Request* request) {
      MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, static_cast<int>(to), tag, comm,
                request);
    });
  };
  options.transport.receive = [comm](std::optional<std::uint32_t> from, int tag, std::span<std::byte> bytes) {
    const int source = from ? static_cast<int>(*from) : MPI_ANY_SOURCE;
    return started([&](MPI_Request* request) {
      MPI_Irecv(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, source, tag, comm, request);
    });
  };
  return options;
}

void train(const char* directory, std::int64_t crash_after) {
  int rank = 0;
  int size = 0;
  MPI_Comm comm{};
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &size);
  const std::int64_t begin = kWeights * rank / size;
  const std::int64_t count = kWeights * (rank + 1) / size - begin;
  std::vector<double> weights(count);
  const auto own = ckptd::Tensor::view(weights.data(), ckptd::DType::float64, {count});
  ckptd::Value state = ckptd::Dict{{"weights", ckptd::shard(own, {kWeights}, {begin})}};

  ckptd::Checkpointer checkpointer(directory, options_over(comm, rank, size));
  std::int64_t step = 0;
  if (const auto restored = checkpointer.restore(state)) {
    step = restored->step;
    if (rank == 0) std::printf("resumed after step %lld\n", static_cast<long long>(step));
  }
  while (++step <= kSteps) {
    for (std::int64_t i = 0; i < count; ++i)
      weights[i] += 0.01 * (std::sin(static_cast<double>(begin + i + step)) - weights[i]);
    checkpointer.save(step, state);
    if (step != crash_after) continue;
    checkpointer.flush();  // these steps take far less time than a copy
    MPI_Barrier(MPI_COMM_WORLD);
    std::_Exit(EXIT_FAILURE);
  }
  checkpointer.finish(kSteps, state);

  unsigned long long bits = 0;
  for (const double weight : weights) bits += std::bit_cast<std::uint64_t>(weight);
  MPI_Allreduce(MPI_IN_PLACE, &bits, 1, MPI_UNSIGNED_LONG_LONG, MPI_SUM, MPI_COMM_WORLD);
  if (rank == 0) std::printf("weights %llx\n", bits);
}

}  // namespace

int main(int argc, char** argv) {
  int threads = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threads);
  try {
    if (argc < 2 || argc > 3) throw std::runtime_error("give RUN [STEP_TO_DIE_AFTER]");
    if (threads != MPI_THREAD_MULTIPLE) throw std::runtime_error("this MPI lacks MPI_THREAD_MULTIPLE");
    train(argv[1], argc == 3 ? std::stoll(argv[2]) : 0);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "trainer: %s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
