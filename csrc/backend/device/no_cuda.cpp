#include "backend/device/accelerator.h"

namespace adasum {

Accelerator cudaAccelerator() {
  return {};
}

}  // namespace adasum
