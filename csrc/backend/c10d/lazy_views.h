#pragma once

namespace adasum {

// Once, before any group is made.
void takeLazyViews();

}  // namespace adasum
