#include "backend/accelerator.h"

namespace adasum {

Accelerator cudaAccelerator() {
  return {};
}

}  // namespace adasum
