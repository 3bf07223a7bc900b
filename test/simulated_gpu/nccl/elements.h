#pragma once

#include <nccl.h>

#include <cstddef>

namespace simulated {

size_t sizeOf(ncclDataType_t type);

// Reduces `ranks` inputs of `count` elements, which lie back to back, in the order of the ranks.
void reduce(const std::byte* inputs, int ranks, size_t count, ncclDataType_t type, ncclRedOp_t op,
            void* result);

}  // namespace simulated
