#include "kernels/cpu/loops.h"

namespace adasum {

std::vector<const Loops*> supportedLoops() {
  std::vector<const Loops*> loops;
#ifdef __x86_64__
  // Every processor with AVX2 also has F16C, which not all compilers can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f")) {
      loops.push_back(&kAvx512Loops);
    }
    loops.push_back(&kAvx2Loops);
  }
#endif
  loops.push_back(&kPortableLoops);
  return loops;
}

}  // namespace adasum
