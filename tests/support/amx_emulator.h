#pragma once

#include <csignal>

namespace nopad {

/// RAII guard that installs a SIGILL handler, which decodes and emulates the AMX instructions that
/// nopad uses. A test on any x86-64 processor then runs the same machine code as on a Xeon.
class AmxEmulator {
 public:
  AmxEmulator();
  ~AmxEmulator();
  AmxEmulator(const AmxEmulator&) = delete;
  AmxEmulator& operator=(const AmxEmulator&) = delete;

 private:
  struct sigaction previous_action_{};
};

}  // namespace nopad
