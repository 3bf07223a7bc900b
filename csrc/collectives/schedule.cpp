#include "collectives/schedule.h"

#include "collectives/ring.h"

namespace adasum {

namespace {

Plan planAdasum(Algorithm algorithm, int rank, const std::vector<int>& nodeOfRank, int radix) {
  return algorithm == Algorithm::Hierarchical
             ? planHierarchy(rank, nodeOfRank, radix)
             : planTree(rank, static_cast<int>(nodeOfRank.size()), radix);
}

constexpr int64_t kBatchBytes = 3 << 20;

// Takes both passes over a *batch* of layers before the next, while it is in cache. Batches decide
// the slices and so the order of sums, which is why they are the same on every transport.
void reduceInBatches(Context& context, const Plan& plan, const Payload& payload,
                     Reduction reduction) {
  Payload batch(payload.dtype());
  for (const Segment& layer : payload.layers()) {
    batch.addLayer(layer.own, layer.range.size());
    const int64_t rest = payload.size() - layer.range.end;
    if (&layer == &payload.layers().back() ||
        payload.bytes(std::min(batch.size(), rest)) >= kBatchBytes) {
      reduceBySlices(context, plan, batch, reduction);
      reduction.norms += reduction.norms != nullptr ? 2 * batch.layers().size() : 0;
      batch = Payload(payload.dtype());
    }
  }
}

}  // namespace

Schedule::Schedule(Algorithm algorithm, int rank, const std::vector<int>& nodeOfRank)
    // On two ranks the ring is the tree, whose schedule shares out the arithmetic.
    : algorithm_(algorithm == Algorithm::Ring && nodeOfRank.size() == 2 ? Algorithm::Tree
                                                                        : algorithm),
      size_(static_cast<int>(nodeOfRank.size())),
      elementwise_(planTree(rank, size_, kMaxInputs)),
      adasum_(planAdasum(algorithm, rank, nodeOfRank, kMaxInputs)),
      adasumInPairs_(planAdasum(algorithm, rank, nodeOfRank, 2)) {}

const Plan& Schedule::planFor(const Payload& payload, const Reduction& reduction) const {
  // A wide stage derives the norms of partial results, which squares the loss from cancellation.
  // Float64 dot products have digits to spare for that only on narrower data.
  return reduction.op != Op::Adasum      ? elementwise_
         : payload.dtype() == DType::F64 ? adasumInPairs_
                                         : adasum_;
}

bool Schedule::inOneStage(const Plan& plan) const {
  return algorithm_ != Algorithm::Ring && plan.size() == 1 && std::ssize(plan[0].inputs) == size_;
}

bool Schedule::goesWhole(const Payload& payload, const Reduction& reduction) const {
  return inOneStage(planFor(payload, reduction)) &&
         payload.bytes(payload.size()) <= kAttachedBytes / (size_ - 1);
}

void Schedule::agree(Context& context, const Signature& signature) const {
  if (algorithm_ == Algorithm::Ring) {
    agreeOnRing(context, signature);
  } else if (size_ > kMaxInputs) {
    agreeByTree(context, signature);
  } else if (size_ > 1) {
    agreeDirectly(context, signature, nullptr);
  }
}

void Schedule::reduce(Context& context, const Payload& payload, const Reduction& reduction) const {
  if (payload.size() == 0) {
    return;
  }
  const Plan& plan = planFor(payload, reduction);
  if (size_ == 1) {
    if (reduction.prescale != 1 || reduction.postscale != 1) {
      context.device.combine({payload.dtype(), 1, 0, {}, payload.layers()},
                             {.weights = {reduction.prescale}, .scale = reduction.postscale});
    }
  } else if (algorithm_ == Algorithm::Ring && reduction.op == Op::Adasum) {
    reduceOnRing(context, payload, reduction);
  } else if (goesWhole(payload, reduction)) {
    reduceWhole(context, plan[0], payload, reduction, gatherWhole(context, payload));
  } else if (inOneStage(plan) && reduction.op == Op::Adasum && context.device.favoursBatches() &&
             payload.bytes(payload.size()) >= 2 * kBatchBytes) {
    reduceInBatches(context, plan, payload, reduction);
  } else {
    reduceBySlices(context, plan, payload, reduction);
  }
  shareNorms(context, payload, reduction);
}

void Schedule::shareNorms(Context& context, const Payload& payload,
                          const Reduction& reduction) const {
  if (reduction.norms != nullptr) {
    Payload norms(DType::F64);
    norms.addLayer(reinterpret_cast<std::byte*>(reduction.norms), 2 * std::ssize(payload.layers()));
    reduce(context, norms, {Op::Sum});
  }
}

void Schedule::agreeAndReduce(Context& context, const Signature& signature,
                              std::span<const Payload> payloads, const Reduction& reduction,
                              const std::function<void()>& agreed) const {
  if (payloads.size() == 1 && goesWhole(payloads[0], reduction)) {
    const auto inputs = agreeDirectly(context, signature, payloads.data());
    agreed();
    reduceWhole(context, planFor(payloads[0], reduction)[0], payloads[0], reduction, inputs);
    shareNorms(context, payloads[0], reduction);
    return;
  }
  agree(context, signature);
  agreed();
  for (const Payload& payload : payloads) {
    reduce(context, payload, reduction);
  }
}

}  // namespace adasum
