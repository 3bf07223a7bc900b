#pragma once

#include <linux/memfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace adasum {

// An anonymous file that only its user can open, or -1 with errno set.
inline int createMemoryFile(const char* name) {
  // The old C library that conda's compilers build against has no memfd_create().
  const int file = static_cast<int>(syscall(SYS_memfd_create, name, MFD_CLOEXEC));
  if (file >= 0 && fchmod(file, 0600) != 0) {
    close(file);
    return -1;
  }
  return file;
}

}  // namespace adasum
