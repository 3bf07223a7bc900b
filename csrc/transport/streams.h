// c10's streams, for any kind of device.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

namespace adasum {

inline c10::Stream currentStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

inline c10::Stream pooledStream(c10::Device device, bool urgent = true) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, urgent);
}

// For background threads: c10 goes back to a thread's device after each event, and would start a
// context on device 0 if that were still the one.
inline void stayOn(c10::Device device) {
  if (!device.is_cpu()) {
    c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
  }
}

inline void stayOn(c10::Stream stream) {
  stayOn(stream.device());
  c10::impl::VirtualGuardImpl(stream.device_type()).exchangeStream(stream);
}

}  // namespace adasum
