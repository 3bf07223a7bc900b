// The Adasum rule, for the CPU and CUDA alike:
//
//     A(a, b) = (1 - a·b / (2 a·a)) a + (1 - a·b / (2 b·b)) b
//
// Every partial result of the tree is a combination Σ cᵢ gᵢ of neighbouring inputs, so the tree
// runs on the coefficients c alone and takes its dot products from the inputs' Gram record.
#pragma once

#include "kernels/device.h"
#include "kernels/gram.h"

namespace adasum {

// The inputs [first, last), whose partial result is Σ cᵢ gᵢ.
struct Subtree {
  int first;
  int last;
};

ADASUM_SHARED double dot(const double* gram, const double* c, Subtree a, Subtree b) {
  double sum = 0;
  for (int i = a.first; i < a.last; ++i) {
    for (int j = b.first; j < b.last; ++j) {
      sum += c[i] * gram[gramIndex(i, j)] * c[j];
    }
  }
  return sum;
}

// Whether `aa` is no more than the rounding noise of its own terms, or too small to divide by.
ADASUM_SHARED bool vanishes(double aa, const double* gram, const double* c, Subtree a) {
  double terms = 0;
  for (int i = a.first; i < a.last; ++i) {
    terms += fabs(c[i]) * sqrt(gram[gramIndex(i, i)]);
  }
  return aa <= 0x1p-48 * terms * terms || aa < 0x1p-1000;
}

// On entry c holds each input's own weight; on return, its coefficient in the tree's result.
ADASUM_SHARED void applyTree(const double* gram, int inputs, double* c) {
  const bool finite = std::isfinite(gramTrace(gram, inputs));
  for (int width = 1; width < inputs; width *= 2) {
    for (int first = 0; first + width < inputs; first += 2 * width) {
      const Subtree a{first, first + width};
      const Subtree b{a.last, a.last + width < inputs ? a.last + width : inputs};
      const double aa = dot(gram, c, a, a);
      const double bb = dot(gram, c, b, b);
      const double ab = finite ? dot(gram, c, a, b) : NAN;
      if (finite && (vanishes(aa, gram, c, a) || vanishes(bb, gram, c, b))) {
        continue;
      }
      for (int i = a.first; i < b.last; ++i) {
        c[i] *= 1 - ab / (2 * (i < a.last ? aa : bb));
      }
    }
  }
}

// The result's norm over the root mean square of the inputs' that are not zero, and at least 1.
ADASUM_SHARED double relativeLength(const double* norms) {
  const double squared = norms[kOfResult] / norms[kOfInputs] * norms[kNonzeroInputs];
  return squared > 1 && std::isfinite(squared) ? sqrt(squared) : 1;
}

// applyTree for one segment's record. Another op keeps its weights, if the segment is finite.
ADASUM_SHARED void solveSegment(const double* gram, int inputs, int64_t segment, Op op, double* c,
                                const NormSums& sums) {
  if (op != Op::Adasum) {
    c[0] = std::isfinite(gramTrace(gram, inputs)) ? c[0] : NAN;
    return;
  }
  if (sums.norms == nullptr) {
    applyTree(gram, inputs, c);
    return;
  }
  double* norms = sums.norms + segment * normColumns(sums.normalizes);
  const auto squaredNorm = [&](Subtree part) {
    return ldexp(dot(gram, c, part, part), static_cast<int>(gram[gramProducts(inputs)]));
  };
  for (int i = 0; i < inputs; ++i) {
    const double input = (sums.inputs >> i & 1) != 0 ? squaredNorm({i, i + 1}) : 0;
    norms[kOfInputs] += input;
    if (sums.normalizes && input != 0) {
      norms[kNonzeroInputs] += 1;
    }
  }
  applyTree(gram, inputs, c);
  if (sums.result) {
    norms[kOfResult] += squaredNorm({0, inputs});
    const double length = sums.normalizes ? relativeLength(norms) : 1;
    for (int i = 0; i < inputs; ++i) {
      c[i] /= length;
    }
  }
}

}  // namespace adasum
