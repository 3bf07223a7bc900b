// The real backend on a device with asynchronous streams. One thread plays both ranks, which works
// only because no call blocks the host.
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "backend/c10d/backend.h"
#include "support/thread_backends.h"

#undef CHECK  // c10's logging has one too
#include "support/catch.h"

namespace adasum::test {
namespace {

using namespace std::chrono_literals;

c10d::ReduceOp adasumOp() {
  return {kAdasumOp};
}

// Stops the current stream of a device until it is opened.
class Gate {
 public:
  explicit Gate(int device) {
    enqueue(queueDevice(device), [opened = promise_.get_future().share()] { opened.wait(); });
  }
  void open() { promise_.set_value(); }

 private:
  std::promise<void> promise_;
};

at::Tensor upload(const at::Tensor& values, int device) {
  return at::empty(values.sizes(), values.options().device(queueDevice(device)))
      .copy_(values, /*non_blocking=*/true);
}

// A copy that is final once the current stream has drained.
at::Tensor readLater(const at::Tensor& tensor) {
  return at::zeros(tensor.sizes(), tensor.scalar_type()).copy_(tensor, /*non_blocking=*/true);
}

at::Tensor read(const at::Tensor& tensor) {
  at::Tensor values = readLater(tensor);
  currentStream(tensor.device()).synchronize();
  return values;
}

struct GroupSettings {
  int size = 2;
  bool useNccl = true;
  bool blockingWait = false;
  bool watchdog = false;
  Algorithm algorithm = Algorithm::Tree;
};

struct Ranks {
  explicit Ranks(const GroupSettings& settings = {})
      : hostNetwork(settings.size), deviceNetwork(settings.size) {
    const auto store = c10::make_intrusive<c10d::HashStore>();
    for (int rank = 0; rank < settings.size; ++rank) {
      nccl.push_back(c10::make_intrusive<ThreadNccl>(deviceNetwork, rank));
      const auto gloo = c10::make_intrusive<ThreadGloo>(hostNetwork, rank);
      const std::function<BackendPtr()> makeNccl = [this, rank] { return nccl[rank]; };
      ranks.push_back(c10::make_intrusive<Backend>(
          Membership{.store = store,
                     .library = gloo,
                     .transport = std::make_shared<GlooTransport>(gloo),
                     .makeNccl = settings.useNccl ? makeNccl : nullptr,
                     .accelerator = queueAccelerator(),
                     .nodeOfRank = std::vector<int>(settings.size),
                     .timeout = 20s,
                     .algorithm = settings.algorithm,
                     .blockingWait = settings.blockingWait,
                     .watchdog = settings.watchdog}));
    }
    // Except the first, which waits for all ranks before it starts NCCL.
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < settings.size; ++rank) {
      threads.emplace_back(
          [this, rank] { adasum(rank, {upload(at::ones({1}), rank)})->wait(20s); });
    }
  }

  ~Ranks() {
    for (auto& rank : ranks) {
      rank->shutdown();
      rank.reset();
    }
    drainAllStreams();
  }

  WorkPtr adasum(int rank, const Tensors& tensors) {
    return ranks[rank]->groupedAllReduce(tensors, {adasumOp()});
  }

  ThreadNetwork hostNetwork;
  ThreadNetwork deviceNetwork;
  std::vector<c10::intrusive_ptr<ThreadNccl>> nccl;
  std::vector<c10::intrusive_ptr<Backend>> ranks;
};

at::Tensor inputOf(int rank) {
  return at::tensor({1.0F, static_cast<float>(rank)});
}

// Each of these brings rank 0 something that depends on rank 1's input.
struct Scenario {
  const char* name;
  std::function<WorkPtr(Backend&, Tensors&)> call;
  std::vector<float> expected;
};

WorkPtr sendOrReceive(Backend& backend, Tensors& tensors) {
  return backend.getRank() == 0 ? backend.recv(tensors, 1, 0) : backend.send(tensors, 0, 0);
}

const std::vector<Scenario> kScenarios{
    {"all_reduce(ADASUM)",
     [](Backend& backend, Tensors& tensors) { return backend.allreduce(tensors, {adasumOp()}); },
     {1.25, 0.75}},
    {"grouped_all_reduce",
     [](Backend& backend, Tensors& tensors) { return backend.allreduce_coalesced(tensors, {}); },
     {2, 1}},
    {"broadcast",
     [](Backend& backend, Tensors& tensors) { return backend.broadcast(tensors, {.rootRank = 1}); },
     {1, 1}},
    {"broadcast",
     [](Backend& backend, Tensors& tensors) {
       return backend.broadcast(tensors, {.rootRank = 1, .asyncOp = false});
     },
     {1, 1}},
    {"recv", sendOrReceive, {1, 1}},
    {"recv",
     [](Backend& backend, Tensors& tensors) {
       backend.startCoalescing();
       sendOrReceive(backend, tensors);
       return backend.endCoalescing();
     },
     {1, 1}}};

// Rank 1's input is still behind the gate when both ranks have made the call.
struct LatePeer {
  explicit LatePeer(const Scenario& scenario, bool blockingWait = false, bool watchdog = false)
      : group({.blockingWait = blockingWait, .watchdog = watchdog}),
        own{upload(inputOf(0), 0)},
        peer{upload(inputOf(1), 1)},
        work(scenario.call(*group.ranks[0], own)),
        peerWork(scenario.call(*group.ranks[1], peer)) {}

  Ranks group;
  Gate gate{1};
  Tensors own;
  Tensors peer;
  WorkPtr work;
  WorkPtr peerWork;
};

}  // namespace

TEST_CASE("wait() and synchronize() order the stream and leave the host free") {
  const Scenario scenario = GENERATE(from_range(kScenarios));
  const bool byWait = GENERATE(true, false);
  CAPTURE(scenario.name, byWait);
  LatePeer late(scenario);
  byWait ? void(late.work->wait()) : late.work->synchronize();
  const at::Tensor seen = readLater(late.work->result()[0]);
  std::this_thread::sleep_for(20ms);
  CHECK(!late.work->isCompleted());
  CHECK(!late.work->exception());

  late.gate.open();
  currentStream(queueDevice(0)).synchronize();
  CHECK(seen.equal(at::tensor(scenario.expected)));
  CHECK((late.work->wait(10s) && late.work->isCompleted() && late.work->isSuccess()));
}

TEST_CASE("wait(timeout) blocks, raises, and may be tried again") {
  const Scenario scenario = GENERATE(from_range(kScenarios));
  CAPTURE(scenario.name);
  LatePeer late(scenario);
  const auto begin = Clock::now();
  CHECK_THROWS_AS(late.work->wait(30ms), c10::DistBackendError);
  CHECK(Clock::now() - begin >= 30ms);
  CHECK_THROWS_WITH(late.work->wait(1ms), Contains(scenario.name) && Contains("did not finish"));

  late.gate.open();
  late.work->wait(10s);
  CHECK(late.work->isCompleted());
  CHECK(read(late.own[0]).equal(at::tensor(scenario.expected)));
}

TEST_CASE("under blocking_wait, wait() returns only when the work is done") {
  const Scenario scenario = GENERATE(from_range(kScenarios));
  CAPTURE(scenario.name);
  LatePeer late(scenario, /*blockingWait=*/true);
  const std::jthread opener([&] {
    std::this_thread::sleep_for(30ms);
    late.gate.open();
  });
  late.work->wait();
  CHECK(late.work->isCompleted());
}

TEST_CASE("a future is complete at once, and carries its events to whichever stream uses it") {
  const Scenario scenario = GENERATE(from_range(kScenarios));
  CAPTURE(scenario.name);
  LatePeer late(scenario);
  const FuturePtr future = late.work->getFuture();
  CHECK(future->completed());
  const c10::StreamGuard other(pooledStream(queueDevice(0)));
  future->wait();
  const at::Tensor seen = readLater(future->value().toTensorVector()[0]);
  std::this_thread::sleep_for(20ms);

  late.gate.open();
  other.current_stream().synchronize();
  CHECK(seen.equal(at::tensor(scenario.expected)));
}

TEST_CASE("a barrier completes only after earlier collectives on streams") {
  LatePeer late(kScenarios[GENERATE(0, 2, 3)]);
  const WorkPtr barrier = late.group.ranks[0]->barrier({});
  const WorkPtr peers = late.group.ranks[1]->barrier({});
  CHECK_THROWS_WITH(barrier->wait(30ms), Contains("barrier"));
  late.gate.open();
  barrier->wait();
  peers->wait();
  CHECK(late.work->isCompleted());
}

TEST_CASE("a barrier's timeout is for the ranks to arrive, not for their earlier calls to end") {
  Ranks group;
  group.nccl[1]->latency = 1500ms;
  std::array tensors{Tensors{upload(inputOf(0), 0)}, Tensors{upload(inputOf(1), 1)}};
  std::vector<WorkPtr> barriers;
  for (int rank = 0; rank < 2; ++rank) {
    group.ranks[rank]->broadcast(tensors[rank], {});
    barriers.push_back(group.ranks[rank]->barrier({.timeout = 500ms}));
  }
  std::ranges::for_each(barriers, [](const WorkPtr& barrier) { CHECK(barrier->wait()); });
  CHECK(read(tensors[1][0]).equal(inputOf(0)));
}

TEST_CASE("tensors that the caller drops stay safe from the allocator") {
  Ranks group;
  Gate gate(0);
  const at::Tensor kept = upload(inputOf(0), 0);
  const WorkPtr work = group.adasum(0, {kept});
  group.adasum(1, {upload(inputOf(1), 1)});
  std::this_thread::sleep_for(30ms);
  gate.open();
  work->wait();
  CHECK(read(kept).equal(at::tensor({1.25F, 0.75F})));
}

TEST_CASE("NCCL, staging through the host and the CPU give the same bits") {
  // On 2 ranks, the ring runs as the tree.
  const auto [algorithm, size] = GENERATE(
      table<Algorithm, int>({{Algorithm::Tree, 2}, {Algorithm::Tree, 3}, {Algorithm::Ring, 3}}));
  const int64_t length = GENERATE(10, 600000);  // the second is several of the ring's chunks
  const bool strided = GENERATE(false, true);
  const bool useNccl = GENERATE(true, false);
  CAPTURE(algorithm, size, length, strided, useNccl);
  Ranks group({.size = size, .useNccl = useNccl, .algorithm = algorithm});
  at::manual_seed(0);
  TensorLists onHost(size);
  TensorLists onDevice(size);
  std::vector<WorkPtr> works;
  for (int rank = 0; rank < size; ++rank) {
    onHost[rank] = {at::randn({length}), at::randn({3}, at::kDouble), at::randn({50, 7})};
    // Whatever does not wait for the rank's own stream reads its input too soon.
    enqueue(queueDevice(rank), [rank] { std::this_thread::sleep_for(10ms * rank); });
    for (const at::Tensor& tensor : onHost[rank]) {
      onDevice[rank].push_back(upload(tensor.clone(), rank));
    }
    if (strided) {
      onHost[rank][2].t_();
      onDevice[rank][2] = onDevice[rank][2].t();
    }
    works.push_back(group.adasum(rank, onDevice[rank]));
    works.push_back(group.adasum(rank, onHost[rank]));
  }
  std::ranges::for_each(works, [](const WorkPtr& work) { work->wait(); });
  for (int rank = 0; rank < size; ++rank) {
    for (size_t i = 0; i < 3; ++i) {
      CHECK(read(onDevice[rank][i]).equal(onHost[0][i]));
    }
  }
  const ThreadNetwork& network = useNccl ? group.deviceNetwork : group.hostNetwork;
  CHECK(std::ssize(network.traffic(0).bytesTo) == (algorithm == Algorithm::Ring ? 1 : size - 1));
}

TEST_CASE("on a mesh, a stream gives the shard and the norms that the CPU gives") {
  const int shards = GENERATE(1, 2, 4);
  const bool useNccl = GENERATE(true, false);
  CAPTURE(shards, useNccl);
  const int size = 4;
  Ranks group({.size = size, .useNccl = useNccl});
  at::manual_seed(0);
  std::vector<WorkPtr> works;
  const auto reduce = [&](int rank, const at::Tensor& rows, const at::Tensor& norms) {
    const auto mesh =
        std::make_shared<Mesh>(rank, std::vector<std::vector<int>>{{0, 1, 2, 3}}, shards, 1);
    works.push_back(group.ranks[rank]->groupedAllReduce(
        rows.split(70, 1), {.op = adasumOp(), .norms = norms, .onMesh = {mesh, {0, 1}}}));
    return Tensors{rows[rank % shards], norms};
  };
  TensorLists onHost;
  TensorLists onDevice;
  for (int rank = 0; rank < size; ++rank) {
    const at::Tensor rows = at::randn({shards, 101});
    const at::Tensor norms = at::zeros({2, 3}, at::kDouble);
    enqueue(queueDevice(rank), [rank] { std::this_thread::sleep_for(10ms * rank); });
    onDevice.push_back(reduce(rank, upload(rows.clone(), rank), upload(norms.clone(), rank)));
    onHost.push_back(reduce(rank, rows, norms));
  }
  std::ranges::for_each(works, [](const WorkPtr& work) { work->wait(); });
  for (int rank = 0; rank < size; ++rank) {
    CHECK(read(onDevice[rank][0]).equal(onHost[rank][0]));
    CHECK(read(onDevice[rank][1]).equal(onHost[0][1]));
  }
  CHECK(onHost[0][1].gt(0).all().item<bool>());
}

TEST_CASE("a batch that raises leaves no call held back") {
  Ranks group;
  std::array tensors{Tensors{upload(inputOf(0), 0)}, Tensors{upload(inputOf(1), 1)}};
  for (int rank = 0; rank < 2; ++rank) {
    Backend& backend = *group.ranks[rank];
    backend.startCoalescing();
    CHECK(!sendOrReceive(backend, tensors[rank]));
    Tensors none;
    CHECK_THROWS_WITH(backend.broadcast(none, {}), Contains("no tensors"));
  }
  const std::array works{group.ranks[0]->broadcast(tensors[0], {}),
                         group.ranks[1]->broadcast(tensors[1], {})};
  std::ranges::for_each(works, [](const WorkPtr& work) { work->wait(10s); });
  CHECK(read(tensors[1][0]).equal(inputOf(1)));
}

TEST_CASE("what a batch has launched before a refused call counts as a call") {
  Ranks group;
  std::array tensors{Tensors{upload(inputOf(0), 0)}, Tensors{upload(inputOf(1), 1)}};
  for (int rank = 0; rank < 2; ++rank) {
    Backend& backend = *group.ranks[rank];
    const uint64_t before = backend.getSequenceNumberForGroup();
    backend.startCoalescing();
    backend.broadcast(tensors[rank], {});
    backend.send(tensors[rank], 1 - rank, kReservedTag);
    CHECK_THROWS_WITH(backend.endCoalescing(), Contains("reserved"));
    CHECK(backend.getSequenceNumberForGroup() == before + 1);
  }
}

TEST_CASE("ranks that disagree on a stream get an error, and so does their next call") {
  Ranks group;
  const std::array works{group.adasum(0, {upload(at::ones({2, 3}), 0)}),
                         group.adasum(1, {upload(at::ones({3, 2}), 1)})};
  for (int rank = 0; rank < 2; ++rank) {
    const auto both = Contains("[2, 3] on rank 0; [3, 2] on rank 1");
    CHECK_THROWS_WITH(works[rank]->wait(10s), both);
    CHECK(works[rank]->getFuture()->hasError());
    CHECK_THROWS_WITH(group.adasum(rank, {at::ones({1})}), both);
  }
}

TEST_CASE("a stream that ran on after NCCL failed is not reported as success") {
  LatePeer late(kScenarios[2]);
  late.group.deviceNetwork.breakAll();
  late.gate.open();
  CHECK_THROWS_AS(late.work->wait(10s), c10::DistBackendError);
  CHECK(!late.work->isSuccess());
}

TEST_CASE("the watchdog fails a call that never ends and frees its stream, unless it is off") {
  const Scenario scenario = kScenarios[GENERATE(0, 2, 3)];
  const bool watchdog = GENERATE(true, false);
  CAPTURE(scenario.name, watchdog);
  LatePeer late(scenario, false, watchdog);
  late.work->wait();
  late.group.ranks[0]->setTimeout(50ms);
  if (watchdog) {
    currentStream(queueDevice(0)).synchronize();
    CHECK(!late.work->isSuccess());
    CHECK_THROWS_WITH(late.group.ranks[0]->barrier({}), Contains("timed out after 50 ms"));
  } else {
    CHECK_THROWS_WITH(late.work->wait(1200ms), Contains("did not finish"));
    late.group.ranks[0]->abort();
    CHECK_THROWS_WITH(late.work->wait(), Contains("aborted"));
  }
  late.gate.open();
}

// Or the tests above would prove little. One small call waits four times: the side stream for the
// caller's, NCCL's for the side stream, and both ways back.
TEST_CASE("leaving out any one stream wait gives a wrong result", "[race]") {
  const int dropped = GENERATE(0, 1, 2, 3, 4);
  CAPTURE(dropped);
  Ranks group;
  const Tensors tensors{upload(at::zeros({2}), 0), upload(inputOf(1), 1)};
  const auto reduce = [&] {
    const std::array works{group.adasum(0, {tensors[0]}), group.adasum(1, {tensors[1]})};
    std::ranges::for_each(works, [](const WorkPtr& work) { work->wait(); });
    return std::array{read(tensors[0]), read(tensors[1])};
  };
  reduce();
  group.nccl[0]->latency = 200ms;
  enqueue(queueDevice(0), [] { std::this_thread::sleep_for(400ms); });
  tensors[0].copy_(inputOf(0), /*non_blocking=*/true);
  dropWait(dropped);
  const bool right = std::ranges::all_of(
      reduce(), [](const at::Tensor& seen) { return seen.equal(at::tensor({1.25F, 0.75F})); });
  CHECK(right == (dropped == 0));
}

}  // namespace adasum::test
