#include "kernels/cpu/loops.h"

#include "kernels/cpu/products.h"
#include "kernels/cpu/sums.h"

namespace adasum {
namespace {

void gram(const LoopInputs& inputs, double* products) {
  visitFloating(inputs.dtype, [&]<class T>(T) {
    inputs.count == 2 ? productsOfPair<T>(inputs, products) : productsOfMany<T>(inputs, products);
  });
}

void combine(const LoopInputs& inputs, Op op, const double* weights, double scale,
             const LoopOutputs& outputs) {
  if (isFloating(inputs.dtype)) {
    visitFloating(inputs.dtype,
                  [&]<class T>(T) { combineFloating<T>(inputs, op, weights, scale, outputs); });
    return;
  }
  visitIntegral(inputs.dtype, [&]<class T>(T) {
    combineIntegral(inputs, opFor(inputs.dtype, op), weights, scale,
                    reinterpret_cast<T*>(outputs.result));
    if (outputs.duplicate != nullptr) {
      std::memcpy(outputs.duplicate, outputs.result, inputs.length * sizeof(T));
    }
  });
}

void copy(std::byte* to, const std::byte* from, int64_t bytes) {
  constexpr int kLine = 64;
  const int64_t done = walkInHalves<kLine>(bytes, [&](int64_t at) ADASUM_INLINE {
    prefetchAhead(from + at);
    prefetchAhead</*kToWrite=*/true>(to + at);
    for (size_t part = 0; part < kLine; part += sizeof(Words)) {
      write(to + at + part, read<Words>(from + at + part));
    }
  });
  std::memcpy(to + done, from + done, bytes - done);
}

// Each step can be undone, so a change of one word always changes a sum of these.
template <class Word>
ADASUM_SHARED Word hashed(Word word, Word place) {
  word += place * 0x9e3779b1U;
  word = (word ^ word >> 16) * 0x85ebca6bU;
  word = (word ^ word >> 13) * 0xc2b2ae35U;
  return word ^ word >> 16;
}

uint32_t checksum(const std::byte* data, Range part, std::byte* copy) {
  Words lanes{};
  Words sums{};
  for (int lane = 0; lane < kWidth; ++lane) {
    lanes[lane] = lane;
  }
  const int64_t done = walkInHalves<4 * kLanes>(part.size(), [&](int64_t offset) ADASUM_INLINE {
    prefetchAhead(data + part.begin + offset);
    for (int lane = 0; lane < kLanes; lane += kWidth) {
      const int64_t at = part.begin + offset + int64_t{4} * lane;
      const auto words = read<Words>(data + at);
      sums += hashed<Words>(words, lanes + static_cast<uint32_t>(at / 4));
      if (copy != nullptr) {
        write(copy + at, words);
      }
    }
  });
  uint32_t sum = 0;
  for (int lane = 0; lane < kWidth; ++lane) {
    sum += sums[lane];
  }
  for (int64_t at = part.begin + done; at < part.end; at += 4) {
    const int64_t bytes = part.end - at < 4 ? part.end - at : 4;
    uint32_t word = 0;
    std::memcpy(&word, data + at, bytes);
    sum += hashed(word, static_cast<uint32_t>(at / 4));
    if (copy != nullptr) {
      std::memcpy(copy + at, &word, bytes);
    }
  }
  return sum;
}

}  // namespace

const Loops ADASUM_LOOPS{ADASUM_LOOPS_NAME, gram, combine, copy, checksum};

}  // namespace adasum
