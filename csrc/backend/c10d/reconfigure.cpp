// Torch's interface for changing a group's members. The Python package connects them.
#include "backend/c10d/backend.h"

namespace adasum {

void Backend::allowReconfigure(std::string handle, Reconfigure reconfigure) {
  const std::scoped_lock lock(mutex_);
  handle_ = std::move(handle);
  reconfigure_ = std::make_shared<const Reconfigure>(std::move(reconfigure));
}

std::shared_ptr<const Backend::Reconfigure> Backend::reconfigurer() const {
  const std::scoped_lock lock(mutex_);
  return reconfigure_;
}

#if ADASUM_CAN_CHANGE_RANKS

c10d::ReconfigureHandle Backend::get_reconfigure_handle() const {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(!closed_, refusalMessage({Failure::Kind::Destroyed}));
  TORCH_CHECK(reconfigure_,
              "adasum: only the group of init_process_group(..., enable_reconfigure=True) can be "
              "reconfigured");
  return handle_;
}

WorkPtr Backend::reconfigure(const c10d::ReconfigureOptions& options) {
  TORCH_CHECK(!inForkedChild(), forkedMessage());
  const auto connect = reconfigurer();
  get_reconfigure_handle();  // throws if there is none
  auto handles = std::visit(
      [](const auto& given) { return std::vector<std::string>(given.begin(), given.end()); },
      options.handles);
  if (!std::holds_alternative<std::vector<std::string>>(options.handles)) {
    std::ranges::sort(handles);
  }
  (*connect)(options.uuid, std::move(handles), options.timeout);
  return endedWork(current().state, {c10d::OpType::UNKNOWN, "reconfigure"});
}

#endif

}  // namespace adasum
