#include "support/job.h"

namespace adasum::test {

TEST_CASE("every rank learns who disagrees, keeps its input, and can go on") {
  const int ranks = GENERATE(3, 8, 9, 70);
  const Algorithm algorithm = GENERATE(Algorithm::Tree, Algorithm::Ring);
  CAPTURE(ranks, algorithm);
  const int odd = ranks - 1;
  Job job(ranks, DType::F32, {10});
  std::vector<std::string> errors(ranks);

  job.run([&](Context& context, const Payload& payload) {
    const int rank = context.transport.rank();
    const Schedule schedule(algorithm, rank, job.nodes);
    // The odd rank's call is too large to ride on the first message, and the others' is not.
    std::vector<float> large(rank == odd ? kAttachedBytes : 0);
    Payload other(DType::F32);
    other.addLayer(reinterpret_cast<std::byte*>(large.data()), std::ssize(large));
    const Signature signature{rank == odd ? 1U : 2U, [&] {
                                return std::vector<Fact>{{"the op", "ADASUM"},
                                                         {"the size", rank == odd ? "big" : "10"}};
                              }};
    try {
      schedule.agreeAndReduce(context, signature, rank == odd ? other : payload, {Op::Adasum});
    } catch (const Error& disagreement) {
      errors[rank] = disagreement.what();
    }
    schedule.agreeAndReduce(context, {}, payload, {Op::Adasum});
  });

  const std::string rest = ranks == 3 ? "0, 1" : "0-" + std::to_string(odd - 1);
  REQUIRE(errors == std::vector(ranks, "ranks disagree on the size: 10 on ranks " + rest +
                                           "; big on rank " + std::to_string(odd)));
  job.expect(algorithm == Algorithm::Ring ? fold
                                          : [](const std::vector<Vector>& v) { return tree(v); });
}

}  // namespace adasum::test
